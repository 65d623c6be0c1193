"""The `callboard` command. Results go to standard output, and progress to standard error."""

import argparse
import dataclasses
import difflib
import json
import sys
from collections.abc import Sequence
from typing import Any, Literal, NoReturn, get_args, get_origin

from callboard import config
from callboard.core.errors import InputError, RunError
from callboard.core.settings import declared


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser("callboard", "Fast, repeatable reinforcement learning on Ray.")
    parser.add_argument("command", choices=COMMANDS, help="train a policy, or evaluate one")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `callboard COMMAND --help`")
    try:
        chosen = parser.parse(sys.argv[1:] if argv is None else argv)
        COMMANDS[chosen["command"]](chosen["arguments"])
    except (InputError, RunError) as error:
        print(f"callboard: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _train(argv: Sequence[str]) -> None:
    parser = _Parser("callboard train", "Train a policy, and write a run folder.")
    parser.add_argument("algorithm", choices=config.ALGORITHMS)
    parser.add_argument("settings", nargs=argparse.REMAINDER, help="see `callboard train ALGORITHM --help`")
    chosen = parser.parse(argv)

    from callboard import api
    from callboard.core.experiment import Experiment
    from callboard.runtime.placement import Placement

    algorithm = config.algorithm_class(chosen["algorithm"])
    parser = _Parser(
        f"callboard train {algorithm.name}",
        f"{algorithm.__doc__} Flags beat --config, then comes the environment's preset, then these defaults.",
    )
    parser.add_argument(
        "--config", metavar="FILE", help="a TOML file of settings, such as a run's config.toml"
    )
    parser.add_settings(Experiment, "the experiment", **algorithm.defaults)
    parser.add_settings(algorithm, algorithm.name)
    parser.add_settings(Placement, "placement, which is not stored")
    run = api.train(algorithm, **parser.parse(chosen["settings"]))
    print(
        f"Trained for {run.summary['steps']:,} steps in {run.summary['seconds']:,.1f} s. "
        f"The policy is in {run.folder}"
    )


def _eval(argv: Sequence[str]) -> None:
    from callboard import api
    from callboard.actors.evaluation import Evaluation

    parser = _Parser("callboard eval", "Play greedy episodes with a trained policy, and print its score.")
    parser.add_argument("policy", metavar="DIR|FILE", help="a run folder, or a policy file")
    parser.add_argument("--env", help="the environment to play (default: the one it was trained on)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_settings(Evaluation, "episodes")
    settings = parser.parse(argv)
    as_json = settings.pop("json", False)
    score = api.evaluate(**settings)
    if score.cut_episodes:
        print(f"{score.cut_episodes} episodes had not ended at --max-steps, and were cut.", file=sys.stderr)
    if as_json:
        print(json.dumps(dataclasses.asdict(score)))
    else:
        print(f"Return {score.mean_return:,.2f} ± {score.std_return:,.2f} over {score.episodes} episodes")


COMMANDS = {"train": _train, "eval": _eval}


class _Parser(argparse.ArgumentParser):
    """Gives only the flags that were typed, as text, and raises InputError instead of printing its usage."""

    def __init__(self, command: str, description: str) -> None:
        super().__init__(
            command, description=description, allow_abbrev=False, argument_default=argparse.SUPPRESS
        )

    def add_settings(self, cls: Any, title: str, **defaults: Any) -> None:
        group = self.add_argument_group(title)
        for name, field in declared(cls).items():
            options: dict[str, Any] = {"metavar": "N" if field.type in (int, float) else name.upper()}
            default = defaults.get(name, field.default)
            if field.type is bool:
                options = {"action": argparse.BooleanOptionalAction}
            elif get_origin(field.type) is Literal:
                options = {"metavar": "|".join(get_args(field.type))}
            elif isinstance(default, tuple):
                options, default = {"metavar": "N", "nargs": "*"}, " ".join(map(str, default))
            help = field.metadata["help"] + ("" if default in (None, "") else f" (default: {default})")
            group.add_argument(f"--{name.replace('_', '-')}", help=help, **options)

    def parse(self, argv: Sequence[str]) -> dict[str, Any]:
        values, unknown = self.parse_known_args(argv)
        if unknown:
            flag = unknown[0].partition("=")[0]
            nearest = difflib.get_close_matches(flag, self._option_string_actions, n=1)
            if nearest:
                raise InputError(f"Unknown setting {flag}. Did you mean {nearest[0]}?")
            self.error(f"unknown setting {flag}")
        return vars(values)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")
