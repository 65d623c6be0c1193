"""An actor hosts any number of lanes, and collects a segment from those that it is asked for."""

import contextlib
import time
from collections.abc import Iterator
from typing import NamedTuple

from callboard.actors import moving
from callboard.actors.episodes import Episode
from callboard.actors.lanes import Sums
from callboard.actors.sources import Source
from callboard.actors.tiles import Tile
from callboard.core.experiment import Task
from callboard.core.messages import LaneState, Segment, Weights
from callboard.core.networks import NatureCNN, PolicyNetwork
from callboard.core.specs import BufferSpec, PolicySpec


class Arrival(NamedTuple):
    envs: range
    state: LaneState | None = None  # None at the run's start.
    is_broken: bool = False  # Whether it must start afresh.


class Collected(NamedTuple):
    """What there is to know of some segments, without their content."""

    steps: dict[int, int]  # Of each environment.
    episodes: list[Episode]
    infos: list[Sums]
    states: dict[int, LaneState]
    seconds: float
    bytes: int = 0  # Of the segments and of the weights, on the wire.


class Actor:
    """Lanes go by their first environment. After any fault, an actor has closed all of its lanes."""

    def __init__(self, source: Source, task: Task, policy: PolicySpec, buffer: BufferSpec) -> None:
        self.source, self.task, self.network, self.steps = source, task, PolicyNetwork(policy), buffer.steps
        self._collect = Tile.collect_episodes if buffer.whole_episodes else Tile.collect
        self.homes: dict[int, Tile] = {}
        for module in self.network.modules():
            if isinstance(module, NatureCNN):
                module.for_acting()

    def host(self, arrivals: list[Arrival], seconds: float = 0) -> list[str]:
        """Gives the reasons why lanes could not be rebuilt, each within `seconds`."""
        by_start, obstacles = {each.envs.start: each for each in arrivals}, []
        with self._closed_by_a_fault():
            self.release([start for start in by_start if start in self.homes])
            for lanes in self.task.tiles([by_start[start].envs for start in sorted(by_start)]):
                tile = Tile(self.source, self.task, lanes)
                for column, lane in tile.ranges.items():
                    self.homes[lane.start], (_, state, is_broken) = tile, by_start[lane.start]
                    if is_broken:
                        moving.restart(tile, column, state)
                    elif state:
                        obstacles.append(moving.rebuild(tile, column, state, seconds))
                    else:
                        tile.open(column)
        return list(dict.fromkeys(filter(None, obstacles)))

    def release(self, starts: list[int]) -> None:
        for start in starts:
            tile = self.homes.pop(start)
            tile.lanes.pop(tile.envs.index(start)).env.close()

    def collect(self, lanes: list[range], weights: Weights) -> tuple[list[Segment], Collected]:
        start, segments, episodes, infos = time.monotonic(), [], [], []
        steps: dict[int, int] = {}
        states: dict[int, LaneState] = {}
        self.network.load(weights.arrays)
        with self._closed_by_a_fault():
            for tile in map(self._tile, self.task.tiles(lanes)):
                segment, ended = self._collect(tile, self.network, self.steps)
                segment.version = weights.version
                segments.append(segment)
                episodes += ended
                infos.append(tile.observer.take_infos())
                steps |= zip(segment.envs, segment.valid.sum(0).tolist(), strict=True)
                states |= moving.describe(tile, segment)
        return segments, Collected(steps, episodes, infos, states, time.monotonic() - start)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self.homes:
                closing.callback(self.homes.popitem()[1].close)

    def _tile(self, lanes: list[range]) -> Tile:
        """One that has just these lanes. Mostly that is the one from the round before."""
        tile = self.homes[lanes[0].start]
        if len(tile.lanes) < len(tile.ranges) or list(tile.ranges.values()) != lanes:
            tile = Tile(self.source, self.task, lanes)
            for column, lane in tile.ranges.items():
                moving.take_over(tile, column, self.homes[lane.start])
                self.homes[lane.start] = tile
        return tile

    @contextlib.contextmanager
    def _closed_by_a_fault(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # The first fault is the one to report.
                self.close()
            raise
