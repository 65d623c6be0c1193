"""Act for the lanes that one actor hosts in one tile, and cut their segments."""

import contextlib
import dataclasses
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from callboard.actors import faults
from callboard.actors.episodes import Episode, Episodes, in_sequence
from callboard.actors.lanes import Lanes, NativeLane, Observer, SeparateLanes
from callboard.actors.sources import Source
from callboard.core import seeds
from callboard.core.distributions import Generated
from callboard.core.errors import RunError
from callboard.core.experiment import Task
from callboard.core.messages import LaneState, Segment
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
        self.source, self.task, self.lanes, self.greedy = source, task, lanes, greedy
        self.envs = range(lanes[0].start, lanes[-1].stop)
        self.rows = self._rows(self.envs, self.envs.start - self.envs.start % task.tile)
        stream = seeds.Stream.EVALUATION_ACTIONS if evaluation else seeds.Stream.ACTIONS
        self.generators = [seeds.generator(task.seed, stream, lane.start) for lane in lanes]
        self.to_environment = to_environment or ActionMap(task.spaces.action)
        self.episodes = Episodes(len(self.envs))
        self.steps = np.zeros(len(self.envs), np.int64)  # Of each environment before the current stride.
        self.valid, self.t = np.zeros((0, len(self.envs)), bool), 0  # That stride's, for messages.
        padded = task.spaces.blank_observations(task.tile)
        self.must_check_each_step = any(leaf.kind in ("choice", "mask") for leaf in task.spaces.observation)
        self.network_input = [torch.from_numpy(array) for array in padded]
        self.observer = Observer(task.spaces, [array[self.rows] for array in padded], source.info_keys)
        self.stepper: Lanes = (NativeLane if task.native else SeparateLanes)(len(self.envs), self.observer)
        seed = seeds.environment_seed(task.seed, self.envs.start, evaluation=evaluation)
        with contextlib.ExitStack() as closing:
            with self._watched():
                self.stepper.open(source, seed, closing)
            self.close = closing.pop_all().close

    def collect(
        self, network: PolicyNetwork, steps: int, round: int, version: int
    ) -> tuple[Segment, list[Episode]]:
        """The next `steps` steps of every lane, and the episodes that ended in them."""
        segment, episodes = self._stride(network, steps)
        return dataclasses.replace(segment, round=round, version=version, lanes=self._lane_states()), episodes

    def collect_episodes(
        self, network: PolicyNetwork, longest: int, round: int, version: int
    ) -> tuple[Segment, list[Episode]]:
        """One whole episode of every environment, padded to the longest."""
        parts, ended = zip(*self.play(network, longest), strict=True)
        episodes = [episode for some in ended for episode in some]
        if len(episodes) < len(self.envs):
            raise RunError(
                f"An episode of {self.source.name}, in environment "
                f"{self.envs[self.episodes.lengths.argmax()]}, "
                f"has not ended after {longest:,} steps. Raise --max-episode-steps, or give it a time limit."
            )
        with self._watched():
            self.stepper.restart()
        return dataclasses.replace(
            in_sequence(parts), round=round, version=version, lanes=self._lane_states()
        ), episodes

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
        with self._earliest_fault_first(segment), self._watched():
            for t, noise in enumerate(
                [None] * steps if self.greedy else self._noise(network, steps, playing)
            ):
                self.t = t
                for history, current in observed:
                    history[t] = current
                if playing is not None:
                    segment.valid[t] = playing
                if self.must_check_each_step:
                    self._refuse_unusable_now(segment.valid[t])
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
        hosted, ranks = noise[:, self.rows], np.array(self.envs) / max(self.task.envs - 1, 1)
        for lane, generator in zip(self.lanes, self.generators, strict=True):
            rows = self._rows(lane)
            if playing is None or playing[rows].any():
                hosted[:, rows] = network.distribution.noise(generator, steps, ranks[rows])
        return torch.from_numpy(noise)

    def _rows(self, envs: range, origin: int | None = None) -> slice:
        origin = self.envs.start if origin is None else origin
        return slice(envs.start - origin, envs.stop - origin)

    def _blank_segment(self, steps: int) -> Segment:
        shape = steps, len(self.envs)
        return Segment(
            round=0,
            version=0,
            first_env=self.envs.start,
            observations=self.task.spaces.blank_observations(steps + 1, len(self.envs)),
            actions=self.task.spaces.blank_actions(*shape),
            log_probs=np.zeros(shape, np.float32),
            rewards=np.zeros(shape),
            terminated=np.zeros(shape, bool),
            truncated=np.zeros(shape, bool),
            valid=np.ones(shape, bool),
            final_observations=[],
            lanes=[],
        )

    def _lane_states(self) -> list[LaneState]:
        lengths, returns = self.episodes.lengths.tolist(), self.episodes.returns.tolist()
        states = []
        for lane, generator, environment in zip(
            self.lanes, self.generators, self.stepper.states(), strict=True
        ):
            rows = self._rows(lane)
            states.append(
                LaneState(
                    first_env=lane.start,
                    noise=generator.bit_generator.state,
                    environment=environment,
                    episode_lengths=lengths[rows],
                    episode_returns=returns[rows],
                    checksum=zlib.crc32(b"".join(array[rows].tobytes() for array in self.observer.current)),
                )
            )
        return states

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

    def _fault(self, fault: str, t: int, row: int) -> RunError:
        return RunError(f"{self.source.name} gave {fault}, {self._where(t, row)}.")

    def _where(self, t: int, row: int) -> str:
        return f"in environment {self.envs[row]} at its step {self.steps[row] + self.valid[:t, row].sum()}"

    def _watched(self) -> contextlib.AbstractContextManager[None]:
        def where() -> str:
            return (
                self._where(self.t, self.stepper.row)
                + " (or another of its native vector)" * self.task.native
            )

        return faults.named(self.source.name, self.source.step_timeout, where)


def _unusable(leaf: Leaf) -> str:
    if leaf.kind == "mask":
        return "an action mask with no valid action, in a state that is not terminal"
    return f"an {leaf.label} that {'lies outside its space' if leaf.kind == 'choice' else 'is not finite'}"
