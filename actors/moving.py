"""Describe a lane, so that another actor can rebuild it exactly, and do that."""

import secrets
import time
import zlib

import numpy as np

from callboard.actors.lanes import SeparateLanes, one_by_one
from callboard.actors.tiles import Tile
from callboard.core.messages import LaneState, Segment

MAX_ACTION_BYTES = 8 * 2**20  # Of an episode. A longer one is not remembered.
UNREADABLE = "its native vector form has no get_state and set_state"
TOO_LONG = "its episode is too long to replay"
DIFFERS = "the same seed and actions led elsewhere"


def describe(tile: Tile, segment: Segment) -> dict[int, LaneState]:
    """Each lane's state at the end of `segment`, by its first environment."""
    steps, lengths = tile.steps.tolist(), tile.episodes.lengths.tolist()
    returns = tile.episodes.returns.tolist()
    states = {}
    for column, lane in tile.lanes.items():
        columns, snapshot, length = tile.columns(column), lane.before_reset, lengths[column]
        if lane.snapshots.is_whole:
            with tile.watched():
                tile.stepper.row = column
                snapshot = lane.snapshots.take()
            snapshot["observations"] = [array[columns].copy() for array in tile.observer.current]
            snapshot["resetting"] = tile.stepper.resetting[columns].copy()
        is_replayed = not (lane.snapshots.is_whole or tile.task.native)
        kept = length * (is_replayed and length * segment.actions[0, 0].nbytes <= MAX_ACTION_BYTES)
        states[tile.envs[column]] = LaneState(
            noise=lane.noise.bit_generator.state,
            seed=lane.seed,
            snapshot=snapshot,
            actions=[segment.actions[-kept:, column].tobytes()] if kept else [],
            has_earlier_actions=kept > len(segment.actions),
            steps=steps[columns],
            episode_lengths=lengths[columns],
            episode_returns=returns[columns],
            checksum=_checksum(tile, columns),
        )
    return states


def needs_replay(state: LaneState) -> bool:
    """Otherwise its snapshot is of the segment's end, and holds everything."""
    return "observations" not in (state["snapshot"] or ())


def take_over(tile: Tile, column: int, other: Tile) -> None:
    """Move a single environment, as it lives, between two tiles of one actor."""
    theirs = other.envs.index(tile.envs[column])
    tile.lanes[column] = other.lanes.pop(theirs)
    for new, old in zip(_per_environment(tile), _per_environment(other), strict=True):
        new[column] = old[theirs]


def rebuild(tile: Tile, column: int, state: LaneState, seconds: float) -> str:
    """Bring a lane to `state`, within `seconds`. If that fails it starts afresh, and this says why."""
    lane, columns = tile.open(column, state["seed"]), tile.columns(column)
    snapshot = lane.before_reset = state["snapshot"]
    with tile.watched():
        if snapshot and not needs_replay(state):
            lane.snapshots.give(snapshot, state["episode_lengths"][0])
            tile.stepper.resetting[columns], obstacle = snapshot["resetting"], ""
            for current, observations in zip(tile.observer.current, snapshot["observations"], strict=True):
                current[columns] = observations
        else:
            obstacle = UNREADABLE if tile.task.native else _replay(tile, column, state, seconds)
    if obstacle:
        tile.lanes.pop(column).env.close()
        restart(tile, column, state)
    else:
        lane.noise.bit_generator.state, tile.steps[columns] = state["noise"], state["steps"]
        tile.episodes.lengths[columns] = state["episode_lengths"]
        tile.episodes.returns[columns] = state["episode_returns"]
    return obstacle


def restart(tile: Tile, column: int, state: LaneState | None) -> None:
    """A new environment with a new seed, so that it neither repeats its first episodes nor its fault."""
    lane, columns = tile.open(column, secrets.randbelow(2**29)), tile.columns(column)
    tile.follows[columns] = False
    if state:
        lane.noise.bit_generator.state, tile.steps[columns] = state["noise"], state["steps"]


def _replay(tile: Tile, column: int, state: LaneState, seconds: float) -> str:
    stepper, lane, blank = tile.stepper, tile.lanes[column], tile.task.spaces.blank_actions(1)
    assert isinstance(stepper, SeparateLanes)
    actions = np.frombuffer(b"".join(state["actions"]), blank.dtype).reshape(-1, blank.shape[1]).copy()
    if len(actions) < state["episode_lengths"][0]:
        return TOO_LONG
    if state["snapshot"] is not None:
        lane.snapshots.give(state["snapshot"])
        stepper.reset(column)
    start, total = time.monotonic(), 0.0
    tile.steps[column] = state["steps"][0] - len(actions)
    for done, action in enumerate(one_by_one(tile.to_environment(actions)) if len(actions) else [], 1):
        try:
            observation, reward, terminated, truncated, info = lane.env.step(action)
        except Exception:  # It took this action the first time.
            return DIFFERS
        if terminated or truncated:
            return DIFFERS
        stepper.show(column, lane.env, observation, info)
        total += np.asarray(reward, float).item()
        tile.steps[column] += 1
        spent = time.monotonic() - start
        if spent > seconds / 20 and spent / done * len(actions) > seconds:
            return f"replaying its episode would take over --rebuild-seconds {seconds:g}"
    is_alike = _checksum(tile, tile.columns(column)) == state["checksum"]
    return "" if is_alike and np.isclose(total, state["episode_returns"][0], atol=1e-6) else DIFFERS


def _per_environment(tile: Tile) -> list[np.ndarray]:
    return [tile.follows, tile.steps, tile.episodes.lengths, tile.episodes.returns, *tile.observer.current]


def _checksum(tile: Tile, columns: slice) -> int:
    return zlib.crc32(b"".join([array[columns].tobytes() for array in tile.observer.current]))
