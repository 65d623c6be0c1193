"""An actor hosts any number of lanes, and collects one segment from each in every round."""

import itertools

from callboard.actors.episodes import Episode
from callboard.actors.sources import Source
from callboard.actors.tiles import Tile
from callboard.core.experiment import Task
from callboard.core.messages import Segment, Weights
from callboard.core.networks import PolicyNetwork
from callboard.core.specs import BufferSpec, PolicySpec


class Actor:
    def __init__(
        self, source: Source, task: Task, policy: PolicySpec, buffer: BufferSpec, lanes: list[range]
    ) -> None:
        """Host the neighbouring `lanes`."""
        self.network, self.steps = PolicyNetwork(policy), buffer.steps
        self._collect = Tile.collect_episodes if buffer.whole_episodes else Tile.collect
        by_tile = itertools.groupby(lanes, lambda lane: lane.start // task.tile)
        self.tiles = [Tile(source, task, list(hosted)) for _, hosted in by_tile]

    def collect(self, round: int, weights: Weights) -> tuple[list[Segment], list[Episode]]:
        self.network.load(weights.arrays)
        results = [
            self._collect(tile, self.network, self.steps, round, weights.version) for tile in self.tiles
        ]
        return [segment for segment, _ in results], [episode for _, ended in results for episode in ended]

    def close(self) -> None:
        for tile in self.tiles:
            tile.close()
