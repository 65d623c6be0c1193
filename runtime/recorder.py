"""Play episodes on the actors, and write them as a Minari dataset that appears whole or not at all."""

import contextlib
import itertools
import os
import re
import tempfile
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gymnasium
from tqdm import tqdm

from callboard.actors import evaluation
from callboard.actors.evaluation import Evaluation, Recording
from callboard.actors.sources import Source
from callboard.core import names, wire
from callboard.core.errors import InputError, Lost, RunError
from callboard.core.messages import Weights
from callboard.core.policy import Policy
from callboard.core.spaces import Array
from callboard.core.spaces import Path as LeafPath
from callboard.replay.datasets import minari_root
from callboard.runtime import seating
from callboard.runtime.actor_process import PlayingActor
from callboard.runtime.display import Display
from callboard.runtime.hosts import Pending, Process, Seat, results
from callboard.runtime.placement import Cluster
from callboard.runtime.signals import orderly_ending

IMAGE_EPISODES = 4  # In one call, which holds them all in memory.


def record(policy: Policy, source: Source, plan: Evaluation, out: Path, where: Cluster) -> evaluation.Score:
    with names.needing("datasets", "Recording"):
        import h5py  # noqa: F401
        import minari
        from minari.data_collector import EpisodeBuffer
        from minari.dataset.minari_storage import MinariStorage

    if source.vector_only:
        raise InputError(f"{source.name} has only a vector form, and recording needs single environments.")
    player = evaluation.Player(source, policy.spec.spaces, False, plan)
    paths = [leaf.path for leaf in policy.spec.spaces.features]
    with source.opened(native=False) as env:
        observation_space, action_space, spec = env.observation_space, env.action_space, _storable(env.spec)
    outcomes = []

    def buffer(each: Recording) -> Any:
        outcomes.append(
            evaluation.Outcome(
                float(each.rewards.sum()), len(each.rewards), len(each.rewards) == plan.max_steps
            )
        )
        observations = _nested(observation_space, dict(zip(paths, each.observations, strict=False)))
        columns: dict[str, Any] = {
            "rewards": each.rewards,
            "terminations": each.terminated,
            "truncations": each.truncated,
        }
        return EpisodeBuffer(
            seed=each.seed, observations=observations, actions=each.actions, infos={}, **columns
        )

    needs = seating.Needs(plan.episodes, source, policy.spec.encoder)
    with (
        orderly_ending() as ending,
        _appearing(out) as folder,
        seating.seats(where, needs, Display.warn) as seats,
    ):
        actors = [
            seats.host.start(PlayingActor, Seat("an actor", cpus=1, on=where.actors_on))
            for _ in range(seats.actors)
        ]
        # JPEG, which is Minari's default for images, is lossy.
        storage = MinariStorage.new(
            folder / "data", observation_space, action_space, spec, jpeg_encoding=False
        )
        played = tqdm(
            _played(actors, player, policy), total=plan.episodes, unit="episode", disable=where.quiet or None
        )
        try:
            storage.update_episodes(map(buffer, played))
        except Lost as loss:
            raise RunError(f"Lost {loss}. Nothing was recorded.") from None
        # Minari opens no dataset that lacks these, so they come last.
        storage.update_metadata({"dataset_id": _identifier(out), "minari_version": minari.__version__})
        ending.shield()
    return evaluation.score(outcomes)


def _played(actors: list[Process], player: evaluation.Player, policy: Policy) -> Iterator[Recording]:
    """The episodes in order, with two calls queued for each actor."""
    starting = [actor.call("start", player.source, policy.spec, False, player.plan) for actor in actors]
    lanes = results(actors, starting)[0]
    most = IMAGE_EPISODES if policy.spec.spaces.has_images else evaluation.WIDTH
    size = min(most, -(-len(lanes) // len(actors)))
    weights = wire.encode(Weights(0, policy.arrays))
    queued: deque[tuple[Process, Pending]] = deque()
    for actor, first in zip(itertools.cycle(actors), range(0, len(lanes), size)):
        queued.append((actor, actor.call("recordings", weights, lanes[first : first + size])))
        while queued and (len(queued) >= 2 * len(actors) or first + size >= len(lanes)):
            oldest, call = queued.popleft()
            yield from oldest.result(call)


def _nested(space: gymnasium.Space[Any], leaves: dict[LeafPath, Array], path: LeafPath = ()) -> Any:
    if isinstance(space, gymnasium.spaces.Dict):
        return {key: _nested(part, leaves, (*path, key)) for key, part in space.items()}
    if isinstance(space, gymnasium.spaces.Tuple):
        return tuple(_nested(part, leaves, (*path, index)) for index, part in enumerate(space))
    return leaves[path].astype(space.dtype, copy=False)


def _storable(spec: Any) -> Any:
    """The registration, where Minari could rebuild the environment from it."""
    with contextlib.suppress(TypeError, ValueError, AttributeError):
        spec.to_json()
        return spec
    return None


def _identifier(out: Path) -> str:
    """Below Minari's root the path is the id. Minari wants a version at its end."""
    out, root = out.resolve(), minari_root().resolve()
    name = re.sub(r"[^\w/-]", "-", out.relative_to(root).as_posix() if out.is_relative_to(root) else out.name)
    return name if re.search(r".-v\d+$", name) else f"{name}-v0"


@contextlib.contextmanager
def _appearing(out: Path) -> Iterator[Path]:
    try:
        if os.path.lexists(out) and (not out.is_dir() or any(out.iterdir())):
            raise InputError(f"{out} exists, and a recording never overwrites. Choose another --out.")
        out.parent.mkdir(parents=True, exist_ok=True)
        scratch = tempfile.TemporaryDirectory(prefix=".partial-", dir=out.parent)
    except OSError as error:
        raise InputError(f"Can't make {out}: {error.strerror}. Choose another --out.") from error
    with scratch:
        try:
            (folder := Path(scratch.name, "dataset").absolute()).mkdir()  # Minari fails on a relative path.
            yield folder
            folder.rename(out)
        except OSError as error:
            raise RunError(f"Can't write {out}: {error.strerror or error}.") from error
