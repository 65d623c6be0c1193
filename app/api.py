"""The Python API. The command line calls these same functions."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from callboard import config as configuration
from callboard.actors import evaluation, sources
from callboard.core.errors import InputError
from callboard.core.experiment import Experiment
from callboard.core.interfaces import Algorithm
from callboard.core.policy import Policy
from callboard.core.settings import declared, given, refuse_unknown
from callboard.runtime import driver, run_folder
from callboard.runtime.placement import Placement

Environment = str | Callable[[], sources.Env]
PathLike = str | os.PathLike[str]


def train(
    algorithm: Algorithm | str,
    env: Environment | None = None,
    *,
    config: PathLike | None = None,
    **settings: Any,
) -> driver.Run:
    """Train `algorithm`, such as `PPO(epochs=4)` or `"ppo"`, on `env`, and write a run folder.

    Every flag of `callboard train` is a keyword. Keywords beat the algorithm's own arguments, then comes the
    TOML file `config`, then the environment's preset. After Ctrl-C the policy is saved, and
    KeyboardInterrupt goes on.
    """
    chosen: Any = configuration.algorithm_class(algorithm) if isinstance(algorithm, str) else algorithm
    if isinstance(chosen, type):
        chosen = chosen()
    stored = {} if config is None else configuration.read_file(Path(config), chosen.name)
    if env is None:
        if "env" not in stored:
            raise InputError("No environment was named. Give one, as in --env CartPole-v1.")
        env = Experiment(env=stored["env"]).env
        sources.refuse_foreign_code(env)
    source = sources.find(env)

    values = {
        **chosen.defaults,
        **configuration.preset(chosen.name, source.name),
        **stored,
        **given(chosen),
        **settings,
    }
    groups: list[Any] = [(cls, declared(cls)) for cls in (type(chosen), Experiment, Placement)]
    refuse_unknown(values, [name for _, fields in groups for name in fields])
    resolved, experiment, placement = (
        cls(**{name: values[name] for name in fields if name in values}) for cls, fields in groups
    )
    return driver.train(resolved, source, experiment, placement)


def load(path: PathLike) -> Policy:
    """The policy in a run folder or a `.safetensors` file. It needs neither Ray nor the environment."""
    return Policy.read(_policy_file(path))


def evaluate(policy: Policy | PathLike, env: Environment | None = None, **settings: Any) -> evaluation.Score:
    """Play greedy episodes in `env`, by default the one that the policy was trained on.

    The keywords are `episodes`, `seed` and `max_steps`.
    """
    plan = evaluation.Evaluation(**settings)
    folder = None
    if not isinstance(policy, Policy):
        folder, policy = _policy_file(policy).parent, load(policy)
    if env is None:
        env = policy.env
        sources.refuse_foreign_code(env, beside=folder)
    return evaluation.evaluate(policy, sources.find(env), plan)


def _policy_file(path: PathLike) -> Path:
    path = Path(path).expanduser()
    file = path / run_folder.POLICY if path.is_dir() else path
    if not file.is_file():
        raise InputError(f"There is no policy at {file}. Name a run folder, or a .safetensors file.")
    return file
