"""`callboard.train`: gather a run's settings from all their sources, and start it."""

from pathlib import Path
from typing import Any

from callboard import config as configuration
from callboard.actors import sources, trust
from callboard.core.errors import InputError
from callboard.core.experiment import Experiment
from callboard.core.interfaces import Algorithm
from callboard.core.policy import Policy
from callboard.core.settings import declared, divide, given
from callboard.learner.initial import inherited_settings
from callboard.loading import load
from callboard.runtime import driver, planning, resuming, run_folder
from callboard.runtime.catalogue import OWN_KEYS
from callboard.runtime.placement import Cluster, Placement, Recovery
from callboard.runtime.run_folder import PathLike

GROUPS = sources.Environment, Experiment, Cluster, Placement, Recovery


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
    may raise `StopRun`. After Ctrl-C the policy and a checkpoint are saved, and KeyboardInterrupt goes on.
    """
    return driver.train(*prepare(algorithm, env, config=config, **settings), callback)


def prepare(
    algorithm: Any, env: Any = None, *, config: PathLike | None = None, **settings: Any
) -> tuple[planning.Plan, Cluster, Placement, Recovery]:
    """All that a run needs, checked. Nothing has been started or written."""
    cls = configuration.algorithm_class(algorithm, GROUPS)
    if clashes := sorted(OWN_KEYS.intersection(cls.metrics)):
        raise InputError(
            f"{cls.name} reports {clashes[0]}, which every run has. Give its metric another name."
        )
    typed = (given(algorithm) if isinstance(algorithm, cls) else {}) | settings
    typed |= {} if env is None else {"env": env}
    chosen = _beneath(typed, config, cls)
    folder, before = _run_to_resume(chosen), {}
    if folder:
        before = configuration.read_file(folder / run_folder.CONFIG, cls)
        if foreign := [name for group in GROUPS[2:] for name in declared(group) if name in before]:
            raise InputError(f"A run stores no {foreign[0]}, so its {run_folder.CONFIG} has been changed.")
        chosen = _beneath(chosen, folder / run_folder.CONFIG, cls) | {"compile": before.get("compile")}

    defaults = {**cls.defaults, **({} if folder else configuration.preset(cls.name, chosen.get("env")))}
    earlier = chosen.get("init_from")
    if earlier is not None:
        if folder and (folder / run_folder.INITIAL).exists():
            earlier = load(folder / run_folder.INITIAL, chosen.get("encoder"))
        elif not isinstance(earlier, Policy):
            earlier = load(Experiment(init_from=earlier).init_from, chosen.get("encoder"))
        inherited = {
            name: value for name, value in inherited_settings(earlier.spec).items() if name in declared(cls)
        }
        defaults |= configuration.preset(cls.name, configuration.FINE_TUNING) | inherited
        defaults["encoder"] = earlier.spec.encoder
    resolved, environment, experiment, where, placement, recovery = divide(defaults | chosen, cls, *GROUPS)
    source = None if environment.env is None else sources.find(environment)
    plan = planning.plan(resolved, source, experiment, earlier)
    resuming.refuse_changes(before, plan.config)
    return plan, where, placement, recovery


def resume(folder: PathLike, *, callback: driver.Callback | None = None, **settings: Any) -> driver.Run:
    """Continue the run in `folder` from its last checkpoint, with any placement and perhaps more `steps`.

    What the run was given as Python objects, such as a function for `env`, must be given again.
    """
    folder = Path(folder).expanduser()
    if not run_folder.is_run(folder):
        raise InputError(f"There is no run to resume in {folder}. Name a run folder.")
    algorithm = settings.pop("algorithm", None)
    if algorithm is None:
        algorithm = configuration.read_table(folder / run_folder.CONFIG).get("algorithm")
        trust.refuse_foreign_code({"algorithm": algorithm}, beside=folder)
    settings.update(out=folder, resume=True)
    return train(algorithm, callback=callback, **settings)


def _beneath(typed: dict[str, Any], config: PathLike | None, cls: Any) -> dict[str, Any]:
    """`typed`, and what the file `config` adds to it."""
    stored = {} if config is None else configuration.read_file(Path(config), cls)
    stored = {key: value for key, value in stored.items() if key not in typed}
    trust.refuse_foreign_code(stored, beside=_came_with(config))
    return stored | typed


def _run_to_resume(chosen: dict[str, Any]) -> Path | None:
    if not Recovery(resume=chosen.get("resume", False)).resume:
        return None
    if (out := Placement(out=chosen.get("out")).out) is None:
        raise InputError("--resume needs --out, the folder of the run to start or continue.")
    return Path(out).expanduser() if run_folder.is_run(Path(out).expanduser()) else None


def _came_with(config: PathLike | None) -> Path | None:
    """The folder whose code a config file may not name. The user's own may lie beside their modules."""
    folder = None if config is None else Path(config).resolve().parent
    return None if folder == Path.cwd() and not (folder / run_folder.POLICY).exists() else folder
