"""What can be learned of an environment in a few seconds of random play."""

import copy
import numbers
import time
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from callboard.actors.snapshots import Snapshot, Snapshots
from callboard.actors.sources import Source
from callboard.actors.survey import Trial, trial
from callboard.core.spaces import Array

SECONDS, MOST_STEPS, MOST_REBUILDS = 1.5, 6_000, 8
OUT_OF_BOUNDS = "an observation passes the bounds of its space, which does not affect training"


@dataclass
class Played:
    """One episode, or its start, with all that it takes to play it again."""

    snapshot: Snapshot | None  # From before its reset. None is the seeded first one.
    actions: list[Any] = field(default_factory=list)
    seen: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Findings:
    breaches: list[str]  # Of Gymnasium's contract.
    repeats: bool
    rebuilds: bool | None  # None where it has no single form to try that on.
    episodes_end: bool
    step_seconds: float  # Roughly.
    build_seconds: float


def examine(source: Source) -> Findings:
    breaches: dict[str, None] = {}
    before = time.monotonic()
    with trial(source, source.vector_only) as played:
        start = time.monotonic()
        episodes, episodes_end = _play(played, breaches)
        seconds = (time.monotonic() - start) / max(played.steps, 1)
    with trial(source, source.vector_only) as again:
        repeats = all(_replays(again, episode, restore=False) for episode in episodes)
    # A fresh environment has not been through the episodes before. What that changes may show only at times.
    longest = sorted(episodes[1:], key=lambda episode: -len(episode.actions)) or episodes
    tried = longest[: max(min(MOST_REBUILDS, int(SECONDS / (start - before))), 1)]
    rebuilds = None if source.vector_only else all(_rebuilds(source, episode) for episode in tried)
    return Findings(list(breaches), repeats, rebuilds, episodes_end, seconds, start - before)


def _rebuilds(source: Source, episode: Played) -> bool:
    with trial(source, native=False) as fresh:
        return _replays(fresh, episode, restore=True)


def _play(played: Trial, breaches: dict[str, None]) -> tuple[list[Played], bool]:
    """An episode that goes on is reset at half time, so that there is always a second one."""
    start, episodes, has_ended = time.monotonic(), [Played(None, seen=[_bits(played)])], False
    while True:
        if (action := played.random_action()) is None:
            breaches["a state that is not terminal has no valid action"] = None
            break
        episodes[-1].actions.append(copy.deepcopy(action))
        is_over = played.step(action)
        episodes[-1].seen.append(_bits(played))
        breaches |= dict.fromkeys(_breaches(played))
        has_ended |= is_over
        spent = max((time.monotonic() - start) / SECONDS, played.steps / MOST_STEPS)
        if spent >= 1 and len(episodes) > 1:
            break
        if is_over or (len(episodes) == 1 and spent > 0.5):
            state = {} if played.native else Snapshots(played.env).take()
            played.reset()
            episodes.append(Played(state, seen=[_bits(played)]))
    return episodes, has_ended


def _replays(played: Trial, episode: Played, *, restore: bool) -> bool:
    if episode.snapshot is not None:
        if restore:
            Snapshots(played.env).give(episode.snapshot)
        played.reset()
    for action, expected in zip([None, *episode.actions], episode.seen, strict=True):
        if action is not None:
            played.step(action)
        if _bits(played) != expected:  # Any further action might be masked, or come after the end.
            return False
    return True


def _bits(played: Trial) -> bytes:
    arrays: list[Array] = [*played.leaves(with_mask=False), np.asarray(played.reward, float)]
    return b"".join(array.tobytes() for array in arrays)


def _breaches(played: Trial) -> list[str]:
    leaves, reward = played.spaces.features, played.reward
    found = [
        f"an {leaf.label} {'lies outside its space' if leaf.kind == 'choice' else 'is not finite'}"
        for leaf, array in zip(leaves, played.leaves(with_mask=False), strict=True)
        if leaf.unusable(array)
    ]
    if not np.isfinite(np.asarray(reward, float)).all():
        found.append("a reward is not finite")
    if not played.native:
        if not isinstance(reward, numbers.Real | np.bool_) and np.ndim(reward):
            found.append(f"a reward is no number, but has shape {np.shape(reward)}")
        if not found and not _contains(played.env.observation_space, played.observation):
            found.append(OUT_OF_BOUNDS)
    return found


def _contains(space: Any, value: Any) -> bool:
    """Gymnasium's own test would also refuse float64 for float32."""
    if hasattr(space, "spaces"):
        keys = space.keys() if hasattr(space, "keys") else range(len(space))
        return all(_contains(space[key], value[key]) for key in keys)
    return bool(space.contains(np.asarray(value, space.dtype)))
