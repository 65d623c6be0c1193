"""`callboard.train`: gather a run's settings from all their sources, and start it."""

from pathlib import Path
from typing import Any

from callboard import config as configuration
from callboard.actors import sources, trust
from callboard.core.experiment import Experiment
from callboard.core.interfaces import Algorithm
from callboard.core.policy import Policy
from callboard.core.settings import declared, divide, given
from callboard.learner.initial import inherited_settings
from callboard.loading import PathLike, load
from callboard.runtime import driver, planning, run_folder
from callboard.runtime.metrics import Metrics
from callboard.runtime.placement import Cluster, Placement

GROUPS = sources.Environment, Experiment, Cluster, Placement


def train(
    algorithm: Algorithm | type[Algorithm] | str,
    env: Any = None,
    *,
    config: PathLike | None = None,
    callback: driver.Callback | None = None,
    **settings: Any,
) -> driver.Run:
    """Train `algorithm`, such as `PPO(epochs=4)` or `"ppo"`, on `env`, and write a run folder.

    Every flag of `callboard train` is a keyword. Keywords beat the algorithm's own arguments, then comes the
    TOML file `config`, then the environment's preset. `callback` is given each line of `metrics.jsonl`, and
    may raise `StopRun`. After Ctrl-C the policy is saved, and KeyboardInterrupt goes on.
    """
    is_instance = not isinstance(algorithm, str | type)
    cls = configuration.algorithm_class(type(algorithm) if is_instance else algorithm, GROUPS)
    metrics = Metrics(cls.metrics)
    typed = (given(algorithm) if is_instance else {}) | settings | ({} if env is None else {"env": env})
    stored = {} if config is None else configuration.read_file(Path(config), cls.name)
    trust.refuse_foreign_code(
        {key: value for key, value in stored.items() if key not in typed}, beside=_came_with(config)
    )
    chosen = stored | typed

    defaults = {**cls.defaults, **configuration.preset(cls.name, chosen.get("env"))}
    earlier = chosen.get("init_from")
    if earlier is not None:
        if not isinstance(earlier, Policy):
            earlier = load(Experiment(init_from=earlier).init_from, chosen.get("encoder"))
        inherited = {
            name: value for name, value in inherited_settings(earlier.spec).items() if name in declared(cls)
        }
        defaults |= configuration.preset(cls.name, configuration.FINE_TUNING) | inherited
        defaults["encoder"] = earlier.spec.encoder
    resolved, environment, experiment, where, placement = divide(defaults | chosen, cls, *GROUPS)
    source = None if environment.env is None else sources.find(environment)
    return driver.train(
        planning.plan(resolved, source, experiment, earlier), where, placement, callback, metrics
    )


def _came_with(config: PathLike | None) -> Path | None:
    """The folder whose code a config file may not name. The user's own may lie beside their modules."""
    folder = None if config is None else Path(config).resolve().parent
    return None if folder == Path.cwd() and not (folder / run_folder.POLICY).exists() else folder
