"""The `callboard` command. Results go to standard output, and progress to standard error."""

import argparse
import contextlib
import dataclasses
import gc
import json
import sys
from collections.abc import Callable, Sequence
from typing import Any

from callboard import config
from callboard.core.errors import InputError, RunError
from callboard.flags import Parser


def main(argv: Sequence[str] | None = None) -> int:
    if argv is None:  # Collections that walk torch's objects would make its import a fifth slower.
        gc.set_threshold(100_000)
    parser = Parser("callboard", "Fast, repeatable reinforcement learning on Ray.")
    parser.formatter_class = argparse.RawDescriptionHelpFormatter
    parser.epilog = "\n".join(
        ["commands:", *(f"  {name:<8}{each.__doc__}" for name, each in COMMANDS.items())]
    )
    parser.add_argument("command", choices=COMMANDS, help="see below")
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="see `callboard COMMAND --help`")
    try:
        chosen = parser.parse(sys.argv[1:] if argv is None else argv)
        command = COMMANDS[chosen["command"]]
        command(Parser(f"callboard {chosen['command']}", str(command.__doc__)), chosen["arguments"])
    except (InputError, RunError) as error:
        print(f"callboard: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130
    return 0


def _train(parser: Parser, argv: Sequence[str]) -> None:
    """Train a policy, and write a run folder."""
    algorithm, settings = _with_algorithm(parser, argv)

    from callboard.training import train

    _sum_up(_aside(train, algorithm, **settings))


def _sweep(parser: Parser, argv: Sequence[str]) -> None:
    """Train several configurations and seeds, and rank them."""
    from callboard.search import NOT_SHARED, Search

    algorithm, settings = _with_algorithm(parser, argv, Search, leaving_out=NOT_SHARED)

    from callboard.sweeping import REPORT, sweep

    found = _aside(sweep, algorithm, **settings)
    print(
        f"{found}\n\nThe best is in {found.folder / 'config.toml'}, and the report in {found.folder / REPORT}"
    )
    if found.failed:
        raise RunError(f"{len(found.failed)} of the trials failed. The same command tries them again.")


def _with_algorithm(
    parser: Parser, argv: Sequence[str], *more: Any, leaving_out: Sequence[str] = ()
) -> tuple[Any, dict[str, Any]]:
    """The algorithm's class, and the settings that were typed."""
    parser.add_argument("algorithm", help=f"{', '.join(config.ALGORITHMS)}, or module:Class")
    parser.add_argument("settings", nargs=argparse.REMAINDER, help=f"see `{parser.prog} ALGORITHM --help`")
    chosen = parser.parse(argv)

    from callboard.training import GROUPS

    algorithm = config.algorithm_class(chosen["algorithm"], GROUPS)
    parser = Parser(
        f"{parser.prog} {chosen['algorithm']}",
        f"{algorithm.__doc__} Flags beat --config, then comes the environment's preset, then these defaults.",
    )
    parser.usage = "%(prog)s --env ENV [settings]"
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings, such as a run's own")
    for group in (*more, *GROUPS[:2], algorithm, *GROUPS[2:]):
        parser.add_settings(group, leaving_out=leaving_out, **algorithm.defaults)
    return algorithm, parser.parse(chosen["settings"])


def _report(parser: Parser, argv: Sequence[str]) -> None:
    """Compare runs on one page, or in one picture."""
    parser.add_argument("folders", metavar="DIR", nargs="+", help="run folders, or folders of them")
    parser.add_argument("--out", metavar="FILE", help="an .html, .png or .svg file (default: report.html)")
    settings = parser.parse(argv)

    from callboard.reporting import report

    print(f"Wrote {report(*settings.pop('folders'), **settings)}")


def _resume(parser: Parser, argv: Sequence[str]) -> None:
    """Continue a run from its last checkpoint."""
    from callboard.runtime.placement import Cluster, Placement, Recovery

    parser.add_argument("folder", metavar="DIR", help="a run folder")
    parser.add_argument("--steps", metavar="N", help="a greater length")
    parser.add_argument("--updates", metavar="N", help="the same, for a run on a dataset")
    parser.add_argument("--dataset", help="the run's dataset, if it has moved")
    parser.add_argument("--step-timeout", metavar="N", help="seconds after which a step counts as hung")
    code = parser.add_argument_group("the run's own code, where Callboard would not run it unasked")
    for name in ("algorithm", "env", "encoder"):
        code.add_argument(f"--{name}")
    code.add_argument("--wrappers", nargs="*", metavar="X")
    for group in (Cluster, Placement, Recovery):
        parser.add_settings(group, leaving_out=("out", "resume"))
    settings = parser.parse(argv)

    from callboard.training import resume

    _sum_up(_aside(resume, **settings))


def _sum_up(run: Any) -> None:
    summary, unit = run.summary, "steps" if run.summary["steps"] else "updates"
    print(
        f"Trained for {summary[unit]:,} {unit} in {summary['seconds']:,.1f} s. The policy is in {run.folder}"
    )
    for which in ("last", "best"):
        if score := summary[f"{which}_evaluation"]:
            normalised = (
                f", normalised {score['normalised_score']:.1f}" if "normalised_score" in score else ""
            )
            print(f"{which.title()} evaluation, after {score[unit]:,} {unit}: {_in_words(score)}{normalised}")
    if summary["bottleneck"]:
        print(summary["advice"])


def _status(parser: Parser, argv: Sequence[str]) -> None:
    """Say how far a run is, whether it is healthy, and what limits it."""
    from callboard.watching import status

    parser.add_argument("folder", metavar="DIR", help="a run folder")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    settings = parser.parse(argv)
    found = status(settings["folder"])
    print(json.dumps(dataclasses.asdict(found)) if "json" in settings else found)


def _eval(parser: Parser, argv: Sequence[str]) -> None:
    """Play episodes with a trained policy, and print its score."""
    from callboard.playing import evaluate

    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument("--video", metavar="FILE", help="film one episode, as .mp4")
    settings = _for_playing(parser).parse(argv)
    as_json = settings.pop("json", False)
    score = dataclasses.asdict(_aside(evaluate, **settings))
    if score["cut_episodes"]:
        print(
            f"{score['cut_episodes']} episodes had not ended at --max-steps, and were cut.", file=sys.stderr
        )
    print(json.dumps(score) if as_json else _in_words(score).capitalize())


def _record(parser: Parser, argv: Sequence[str]) -> None:
    """Write a policy's episodes as a Minari dataset."""
    from callboard.playing import record
    from callboard.runtime.placement import Cluster

    parser.add_argument("--out", metavar="DATASET", required=True, help="the dataset's folder")
    _for_playing(parser).add_settings(Cluster)
    settings = parser.parse(argv)
    print(f"Recorded {settings['out']}: {_in_words(dataclasses.asdict(_aside(record, **settings)))}")


def _export(parser: Parser, argv: Sequence[str]) -> None:
    """Write a policy as one ONNX file."""
    parser.add_argument("--onnx", metavar="FILE", required=True, help="the file to write")
    settings = _with_policy(parser).parse(argv)

    from callboard.exporting import export

    inputs = ", ".join(_aside(export, **settings))
    print(f"Wrote {settings['onnx']}, from {inputs} to action. It agrees with the policy in ONNX Runtime.")


def _check(parser: Parser, argv: Sequence[str]) -> None:
    """Say whether an environment is ready for a run, and how many actors it needs."""
    from callboard.actors.sources import Environment
    from callboard.checking import check

    parser.add_argument("name", metavar="ENV", nargs="?", help="the same as --env")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_settings(Environment)
    settings = parser.parse(argv)
    as_json, env = settings.pop("json", False), settings.pop("name", None) or settings.pop("env", None)
    if env is None:
        parser.error("name an environment")
    found = _aside(check, **settings | {"env": env})
    print(json.dumps(dataclasses.asdict(found)) if as_json else found)
    if not found.can_train:
        raise RunError(f"{env} can't be trained on as it is.")


COMMANDS = {
    "train": _train,
    "resume": _resume,
    "status": _status,
    "eval": _eval,
    "check": _check,
    "record": _record,
    "export": _export,
    "report": _report,
    "sweep": _sweep,
}


def _aside[T](job: Callable[..., T], /, *args: Any, **settings: Any) -> T:
    """What an environment prints is no result, and would spoil `--json`."""
    with contextlib.redirect_stdout(sys.stderr):
        return job(*args, **settings)


def _with_policy(parser: Parser) -> Parser:
    parser.add_argument("policy", metavar="DIR|FILE", help="a run folder, or a policy file")
    parser.add_argument("--encoder", help="module:Class of the encoder, if the policy was trained with yours")
    return parser


def _for_playing(parser: Parser) -> Parser:
    from callboard.actors.evaluation import Evaluation
    from callboard.actors.sources import Environment

    _with_policy(parser).add_settings(Evaluation)
    parser.add_settings(Environment, "environment (default: the one that the policy was trained on)")
    return parser


def _in_words(score: dict[str, Any]) -> str:
    return (
        f"return {score['mean_return']:,.2f} ± {score['std_return']:,.2f} over {score['episodes']} episodes"
    )
