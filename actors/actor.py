"""An actor hosts any number of lanes, and collects one segment from each in every round."""

import contextlib

from callboard.actors.episodes import Episode
from callboard.actors.lanes import Sums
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
        with contextlib.ExitStack() as closing:
            self.tiles = [
                closing.enter_context(contextlib.closing(Tile(source, task, some)))
                for some in task.tiles(lanes)
            ]
            self.close = closing.pop_all().close

    def collect(self, round: int, weights: Weights) -> tuple[list[Segment], list[Episode]]:
        self.network.load(weights.arrays)
        results = [
            self._collect(tile, self.network, self.steps, round, weights.version) for tile in self.tiles
        ]
        return [segment for segment, _ in results], [episode for _, ended in results for episode in ended]

    def take_infos(self) -> list[Sums]:
        return [tile.observer.take_infos() for tile in self.tiles]
