"""Act for the lanes that one actor hosts in one tile, and cut their segments."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from callboard.actors import faults
from callboard.actors.episodes import Episode, Episodes, in_sequence
from callboard.actors.lanes import Lane, NativeLane, Observer, SeparateLanes, Stepper
from callboard.actors.sources import Source
from callboard.core import seeds
from callboard.core.distributions import Generated
from callboard.core.errors import LaneFault, RunError
from callboard.core.experiment import Task
from callboard.core.messages import Segment
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import ActionMap, Array, Leaf

LONGEST_STRIDE = 32


class Tile:
    """The network always sees `task.tile` rows, and an environment always sits in the same one.

    Rows hosted elsewhere are padding. A batch of any other size would round differently, so this is what
    makes an action independent of where its lane runs. An `evaluation` tile has seeds of its own.
    """

    def __init__(
        self,
        source: Source,
        task: Task,
        lanes: list[range],
        *,
        evaluation: bool = False,
        greedy: bool = False,
        to_environment: ActionMap | None = None,
    ) -> None:
        """Its `lanes` have yet to be opened, rebuilt or taken over. Environment `envs[i]` has column i."""
        self.source, self.task, self.evaluation, self.greedy = source, task, evaluation, greedy
        self.envs = [env for lane in lanes for env in lane]
        self.ranges = {self.envs.index(lane.start): lane for lane in lanes}  # By their first columns.
        self.lanes: dict[int, Lane] = {}  # Likewise, and only while they are here.
        self.to_environment = to_environment or ActionMap(task.spaces.action)
        self.episodes = Episodes(len(self.envs))
        self.follows = np.full(len(self.envs), not task.max_lag)
        self.steps = np.zeros(len(self.envs), np.int64)  # Of each environment before the current stride.
        self.valid, self.t = np.zeros((0, len(self.envs)), bool), 0  # That stride's, for messages.
        self.must_check_each_step = any(leaf.kind in ("choice", "mask") for leaf in task.spaces.observation)

        padded, rows = task.spaces.blank_observations(task.tile), np.array(self.envs) % task.tile
        has_gaps = rows[-1] - rows[0] >= len(rows)
        self.rows: Any = rows if has_gaps else slice(rows[0], rows[-1] + 1)  # A slice gives views.
        self.network_input = [torch.from_numpy(array) for array in padded]
        self.observer = Observer(task.spaces, [array[self.rows] for array in padded], source.info_keys)
        self.copies = list(zip(padded, self.observer.current, strict=True)) if has_gaps else []
        self.stepper: Stepper = (NativeLane if task.native else SeparateLanes)(self.lanes, self.observer)

    def open(self, column: int, seed: int | None = None) -> Lane:
        """Begin the lane at `column` as at the run's start, or else with `seed` for its environment."""
        first = self.envs[column]
        stream = seeds.Stream.EVALUATION_ACTIONS if self.evaluation else seeds.Stream.ACTIONS
        if seed is None:
            seed = seeds.environment_seed(self.task.seed, first, evaluation=self.evaluation)
        with self.watched():
            noise = seeds.generator(self.task.seed, stream, first)
            self.lanes[column] = self.stepper.open(column, self.source, seed, noise)
        return self.lanes[column]

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            while self.lanes:
                closing.callback(self.lanes.popitem()[1].env.close)

    def columns(self, column: int) -> slice:
        """Of the lane that begins at `column`."""
        return slice(column, column + len(self.ranges[column]))

    def collect(self, network: PolicyNetwork, steps: int) -> tuple[Segment, list[Episode]]:
        """The next `steps` steps of every lane, and the episodes that ended in them."""
        return self._stride(network, steps)

    def collect_episodes(self, network: PolicyNetwork, longest: int) -> tuple[Segment, list[Episode]]:
        """One whole episode of every environment, padded to the longest."""
        parts, ended = zip(*self.play(network, longest), strict=True)
        episodes = [episode for some in ended for episode in some]
        if len(episodes) < len(self.envs):
            raise RunError(
                f"An episode of {self.source.name}, in environment "
                f"{self.envs[self.episodes.lengths.argmax()]}, "
                f"has not ended after {longest:,} steps. Raise --max-episode-steps, or give it a time limit."
            )
        with self.watched():
            self.stepper.restart()
        return in_sequence(parts), episodes

    def play(self, network: PolicyNetwork, longest: int) -> Iterator[tuple[Segment, list[Episode]]]:
        """Each environment's episode to its end, or for `longest` steps, in strides that grow."""
        playing, taken = np.ones(len(self.envs), bool), 0
        while playing.any() and taken < longest:
            steps = min(taken + 1, LONGEST_STRIDE, longest - taken)
            yield self._stride(network, steps, playing)
            taken += steps

    @torch.inference_mode()
    def _stride(
        self, network: PolicyNetwork, steps: int, playing: Array | None = None
    ) -> tuple[Segment, list[Episode]]:
        segment, distribution = self._blank_segment(steps), network.distribution
        observed = list(zip(segment.observations, self.observer.current, strict=True))
        outputs, actions = [], []
        self.valid = segment.valid
        noises = [None] * steps if self.greedy else self._noise(network, steps, playing)
        with self._earliest_fault_first(segment), self.watched():
            for t, noise in enumerate(noises):
                self.t = t
                for history, current in observed:
                    history[t] = current
                if playing is not None:
                    segment.valid[t] = playing
                if self.must_check_each_step:
                    self._refuse_unusable_now(segment.valid[t])
                for padded, current in self.copies:
                    padded[self.rows] = current
                action, output = network.act(self.network_input, noise)
                self.stepper.step(self.to_environment(action.numpy()[self.rows]), segment, t, playing)
                outputs.append(output)
                actions.append(action)
        for history, current in observed:
            history[steps] = current

        taken = torch.stack(actions)
        segment.actions[:] = taken.numpy()[:, self.rows]
        if not isinstance(distribution, Generated):
            segment.log_probs[:] = distribution.log_prob(torch.stack(outputs), taken).numpy()[:, self.rows]
        segment.final_observations = self.observer.take_finals()
        self._refuse_unusable(segment)
        self.steps, self.t = self.steps + segment.valid.sum(0), 0
        return segment, self.episodes.finished_in(segment)

    def _noise(self, network: PolicyNetwork, steps: int, playing: Array | None) -> torch.Tensor:
        """A lane that has finished draws nothing, so its stream does not depend on its neighbours."""
        noise = np.zeros((steps, self.task.tile, *network.distribution.noise_shape), np.float32)
        ranks = np.array(self.envs) % self.task.envs / max(self.task.envs - 1, 1)
        for column, lane in self.lanes.items():
            columns, row = self.columns(column), self.envs[column] % self.task.tile
            if playing is None or playing[columns].any():
                drawn = network.distribution.noise(lane.noise, steps, ranks[columns])
                noise[:, row : row + drawn.shape[1]] = drawn
        return torch.from_numpy(noise)

    def _blank_segment(self, steps: int) -> Segment:
        shape = steps, len(self.envs)
        follows, self.follows = self.follows, np.full(len(self.envs), not self.task.max_lag)
        return Segment(
            version=0,
            envs=self.envs,
            follows=follows,
            observations=self.task.spaces.blank_observations(steps + 1, len(self.envs)),
            actions=self.task.spaces.blank_actions(*shape),
            log_probs=np.zeros(shape, np.float32),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            final_observations=[],
        )

    def _refuse_unusable_now(self, valid: Array) -> None:
        """What must not wait for the stride's end: it would break the network, or give a forbidden action."""
        for leaf, current in zip(self.task.spaces.observation, self.observer.current, strict=True):
            if leaf.kind in ("choice", "mask"):
                unusable = leaf.unusable(current)
                if (unusable := unusable & valid if leaf.kind == "mask" else unusable).any():
                    raise self._fault(_unusable(leaf), self.t, int(unusable.argmax()))

    def _refuse_unusable(self, segment: Segment) -> None:
        found = {"a reward that is not finite": ~np.isfinite(segment.rewards)}
        for leaf, seen, finals in zip(
            self.task.spaces.observation, segment.observations, segment.final_observations, strict=True
        ):
            unusable = np.zeros(seen.shape[:2], bool) if leaf.kind == "mask" else leaf.unusable(seen)
            unusable[1:][segment.truncated] |= leaf.unusable(finals)
            found[_unusable(leaf)] = unusable
        for fault, where in found.items():
            if where.any():
                raise self._fault(fault, *np.argwhere(where)[0])

    @contextlib.contextmanager
    def _earliest_fault_first(self, segment: Segment) -> Iterator[None]:
        """A NaN observation gives a NaN action, and the environment may then raise over that."""
        try:
            yield
        except RunError:
            segment.final_observations = self.observer.take_finals()
            self._refuse_unusable(segment)
            raise

    def _fault(self, fault: str, t: int, row: int) -> LaneFault:
        return LaneFault(f"{self.source.name} gave {fault}, {self._where(t, row)}.", self._lane_of(row))

    def _where(self, t: int, row: int) -> str:
        return f"in environment {self.envs[row]} at its step {self.steps[row] + self.valid[:t, row].sum()}"

    def _lane_of(self, row: int) -> int:
        return self.envs[0 if self.task.native else row]

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        def where() -> str:
            vector = " (or another of its native vector)" * self.task.native
            return self._where(self.t, self.stepper.row) + vector

        try:
            with faults.named(self.source.name, self.source.step_timeout, where):
                yield
        except LaneFault:
            raise
        except RunError as error:
            raise LaneFault(str(error), self._lane_of(self.stepper.row)) from None


def _unusable(leaf: Leaf) -> str:
    if leaf.kind == "mask":
        return "an action mask with no valid action, in a state that is not terminal"
    return f"an {leaf.label} that {'lies outside its space' if leaf.kind == 'choice' else 'is not finite'}"
