"""Play a trained policy: to score it, to film it, or to record a dataset."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

from callboard.actors import evaluation, sources, trust
from callboard.actors.evaluation import Evaluation, Score
from callboard.actors.survey import Trial
from callboard.core import names, seeds
from callboard.core.errors import InputError
from callboard.core.policy import Policy
from callboard.core.settings import declared, divide
from callboard.loading import load, locate
from callboard.runtime import recorder
from callboard.runtime.placement import Cluster
from callboard.runtime.run_folder import PathLike, replacing


def evaluate(
    policy: Policy | PathLike,
    env: Any = None,
    *,
    encoder: Any = None,
    video: PathLike | None = None,
    **settings: Any,
) -> Score:
    """Play episodes in `env`, by default the one that the policy was trained on, and with `video` film one.

    Every flag of `callboard eval` is a keyword.
    """
    policy, source, plan = _gather(policy, env, encoder, settings, Evaluation)
    player = evaluation.Player(source, policy.spec.spaces, policy.native, plan)
    if video is not None:
        _film(policy, source, plan, Path(video).expanduser())
    return evaluation.score(player.outcomes(policy.network, player.task.lanes()))


def record(
    policy: Policy | PathLike, env: Any = None, *, out: PathLike, encoder: Any = None, **settings: Any
) -> Score:
    """Write episodes as a Minari dataset in the folder `out`. Every flag of the command is a keyword."""
    policy, source, plan, where = _gather(policy, env, encoder, settings, Evaluation, Cluster)
    return recorder.record(policy, source, plan, Path(out).expanduser(), where)


def _gather(policy: Any, env: Any, encoder: Any, settings: dict[str, Any], *groups: Any) -> list[Any]:
    """The policy, its environment's source, and an instance of each of `groups`."""
    folder = None
    if not isinstance(policy, Policy):
        folder, policy = locate(policy).parent, load(policy, encoder)
    typed = settings | ({} if env is None else {"env": env})
    stored = {
        key: value
        for key, value in policy.recipe.items()
        if key not in typed and key in declared(sources.Environment)
    }
    if "env" not in stored | typed:
        raise InputError("The policy was trained from a dataset alone. Name an environment, with --env.")
    trust.refuse_foreign_code(stored, beside=folder)
    environment, *rest = divide(stored | typed, sources.Environment, *groups)
    return [policy, sources.find(environment), *rest]


def _film(policy: Policy, source: sources.Source, plan: Evaluation, file: Path) -> None:
    if file.suffix.lower() != ".mp4":
        raise InputError(f"A video's name must end in .mp4; got {file}.")
    with names.needing("video", "A video"):
        import imageio.v2
        import imageio_ffmpeg  # noqa: F401

    with source.opened(native=False, **source.for_filming) as env, replacing(file) as partial:
        if env.render_mode != "rgb_array":
            raise InputError(
                f"A video needs {source.name} to take render_mode='rgb_array', or to be made with it."
            )
        trial = Trial(source, env, native=False)
        rng = np.random.default_rng(plan.seed) if plan.sample else None
        trial.reset(seeds.environment_seed(plan.seed, 0, evaluation=True))
        to_environment = evaluation.action_map(policy.spec.spaces, trial.spaces, source.name)
        options: dict[str, Any] = {"fps": env.metadata.get("render_fps", 30), "macro_block_size": 1}
        padding = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2"]  # H.264 takes even sides alone.
        with imageio.v2.get_writer(partial, output_params=padding, **options) as writer:
            is_over = False
            for step in itertools.count():
                with trial.watched():
                    frame = np.asarray(env.render())
                writer.append_data(frame)
                if is_over or step == plan.max_steps:
                    break
                action = policy.act(
                    trial.observation, trial.leaves()[-1] if trial.spaces.mask else None, rng=rng
                )
                is_over = trial.step(to_environment(to_environment.inverse(np.array([action])))[0])
