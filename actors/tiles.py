"""Act for the lanes that one actor hosts in one tile, and cut their segments."""

import contextlib
import dataclasses
import traceback
import zlib
from collections.abc import Iterator

import numpy as np
import torch

from callboard.actors.episodes import Episode, Episodes
from callboard.actors.lanes import Lanes, NativeLane, Observer, SeparateLanes
from callboard.actors.sources import Source
from callboard.core import seeds
from callboard.core.errors import RunError
from callboard.core.experiment import Task
from callboard.core.messages import STEP_FIELDS, LaneState, Segment
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import ActionMap, Array

LONGEST_STRIDE = 32
DEAD_END = "an action mask with no valid action, in a state that is not terminal"


class Tile:
    """The network always sees `task.tile` rows, and an environment always sits in the same one.

    Rows hosted elsewhere are padding. A batch of any other size would round differently, so this is what
    makes an action independent of where its lane runs. An `evaluation` tile is greedy, on seeds of its own.
    """

    def __init__(self, source: Source, task: Task, lanes: list[range], *, evaluation: bool = False) -> None:
        self.name, self.task, self.lanes, self.evaluation = source.name, task, lanes, evaluation
        self.envs = range(lanes[0].start, lanes[-1].stop)
        self.rows = self._rows(self.envs, self.envs.start - self.envs.start % task.tile)
        self.generators = [seeds.generator(task.seed, seeds.Stream.ACTIONS, lane.start) for lane in lanes]
        self.to_environment = ActionMap(task.spaces.action)
        self.episodes = Episodes(len(self.envs))
        self.steps = np.zeros(len(self.envs), np.int64)  # Of each environment, for messages.
        padded = task.spaces.blank_observations(task.tile)
        self.network_input = [torch.from_numpy(array) for array in padded]
        self.observer = Observer(task.spaces, [array[self.rows] for array in padded])
        seed = seeds.environment_seed(task.seed, self.envs.start, evaluation=evaluation)
        self.stepper: Lanes
        with self._blame():
            if task.native and source.make_vector:
                self.stepper = NativeLane(source.make_vector(len(self.envs)), seed, self.observer)
            else:
                self.stepper = SeparateLanes([source.make() for _ in self.envs], seed, self.observer)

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
                f"An episode of {self.name}, in environment {self.envs[self.episodes.lengths.argmax()]}, "
                f"has not ended after {longest:,} steps. Raise --max-episode-steps, or give it a time limit."
            )
        with self._blame():
            self.stepper.restart()
        length = max(episode.length for episode in episodes)
        observations = zip(*(part.observations for part in parts), strict=True)
        finals = zip(*(part.final_observations for part in parts), strict=True)
        return Segment(
            round=round,
            version=version,
            first_env=self.envs.start,
            observations=[
                np.concatenate([leaf[0][:1], *(part[1:] for part in leaf)])[: length + 1]
                for leaf in observations
            ],
            final_observations=[np.concatenate(leaf) for leaf in finals],
            lanes=self._lane_states(),
            **{
                name: np.concatenate([getattr(part, name) for part in parts])[:length] for name in STEP_FIELDS
            },
        ), episodes

    def play(self, network: PolicyNetwork, longest: int) -> Iterator[tuple[Segment, list[Episode]]]:
        """Each environment's episode to its end, or for `longest` steps, in strides that grow."""
        playing, taken = np.ones(len(self.envs), bool), 0
        while playing.any() and taken < longest:
            steps = min(taken + 1, LONGEST_STRIDE, longest - taken)
            yield self._stride(network, steps, playing)
            taken += steps

    def close(self) -> None:
        self.stepper.close()

    @torch.inference_mode()
    def _stride(
        self, network: PolicyNetwork, steps: int, playing: Array | None = None
    ) -> tuple[Segment, list[Episode]]:
        segment, distribution = self._blank_segment(steps), network.distribution
        observed = list(zip(segment.observations, self.observer.current, strict=True))
        outputs, actions = [], []
        with self._blame():
            for t, noise in enumerate(self._noise(network, steps, playing).unbind()):
                for history, current in observed:
                    history[t] = current
                if playing is not None:
                    segment.valid[t] = playing
                if self.task.spaces.mask:
                    self._refuse_dead_ends(segment, t)
                output = network(network.inputs(self.network_input))
                action = distribution.mode(output) if self.evaluation else distribution.sample(output, noise)
                self.stepper.step(self.to_environment(action.numpy()[self.rows]), segment, t, playing)
                outputs.append(output)
                actions.append(action)
        for history, current in observed:
            history[steps] = current

        taken = torch.stack(actions)
        segment.actions[:] = taken.numpy()[:, self.rows]
        segment.log_probs[:] = distribution.log_prob(torch.stack(outputs), taken).numpy()[:, self.rows]
        segment.final_observations = self.observer.take_finals()
        self._refuse_unusable(segment)
        self.steps += segment.valid.sum(0)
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

    def _refuse_dead_ends(self, segment: Segment, t: int) -> None:
        """Before the step, which the environment would otherwise be given a masked action for."""
        stuck = self.task.spaces.observation[-1].unusable(segment.observations[-1][t]) & segment.valid[t]
        if stuck.any():
            raise self._fault(DEAD_END, segment, t, int(stuck.argmax()))

    def _refuse_unusable(self, segment: Segment) -> None:
        faults = {"a reward that is not finite": ~np.isfinite(segment.rewards)}
        for leaf, seen, finals in zip(
            self.task.spaces.observation, segment.observations, segment.final_observations, strict=True
        ):
            is_mask = leaf.kind == "mask"
            unusable = np.zeros(seen.shape[:2], bool) if is_mask else leaf.unusable(seen)
            unusable[1:][segment.truncated] |= leaf.unusable(finals)
            faults[
                DEAD_END if is_mask else f"an {leaf.label} that is not finite, or lies outside its space"
            ] = unusable
        for fault, where in faults.items():
            if where.any():
                raise self._fault(fault, segment, *np.argwhere(where)[0])

    def _fault(self, fault: str, segment: Segment, t: int, row: int) -> RunError:
        step = self.steps[row] + segment.valid[:t, row].sum()
        return RunError(f"{self.name} gave {fault}, in environment {self.envs[row]} at its step {step}.")

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        """Carry the traceback as text, so that it reads the same from a Ray worker as from this process."""
        try:
            yield
        except RunError:
            raise
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise RunError(
                f"{self.name} failed among environments {self.envs[0]}-{self.envs[-1]}:\n{trace}"
            ) from None
