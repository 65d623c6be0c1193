"""Act for the lanes that one actor hosts in one tile, and cut their segments."""

import contextlib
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
from callboard.core.messages import LaneState, Segment
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import ActionMap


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
        padded = task.spaces.blank_observations(task.tile)
        self.network_input = [torch.from_numpy(array) for array in padded]
        self.observer = Observer(task.spaces.observation, [array[self.rows] for array in padded])
        seed = seeds.environment_seed(task.seed, self.envs.start, evaluation=evaluation)
        self.stepper: Lanes
        with self._blame():
            if task.native and source.make_vector:
                self.stepper = NativeLane(source.make_vector(len(self.envs)), seed, self.observer)
            else:
                self.stepper = SeparateLanes([source.make() for _ in self.envs], seed, self.observer)

    @torch.inference_mode()
    def collect(
        self, network: PolicyNetwork, steps: int, round: int, version: int
    ) -> tuple[Segment, list[Episode]]:
        """The next `steps` steps of every lane, and the episodes that ended in them."""
        segment, distribution = self._blank_segment(steps, round, version), network.distribution
        observed = list(zip(segment.observations, self.observer.current, strict=True))
        noise = np.zeros((steps, self.task.tile, *distribution.noise_shape), np.float32)
        for lane, generator in zip(self.lanes, self.generators, strict=True):
            noise[:, self.rows][:, self._rows(lane)] = distribution.noise(generator, steps, len(lane))

        outputs, actions = [], []
        with self._blame():
            for t, step_noise in enumerate(torch.from_numpy(noise).unbind()):
                for history, current in observed:
                    history[t] = current
                output = network(self.network_input)
                action = (
                    distribution.mode(output) if self.evaluation else distribution.sample(output, step_noise)
                )
                self.stepper.step(self.to_environment(action.numpy()[self.rows]), segment, t)
                outputs.append(output)
                actions.append(action)
        for history, current in observed:
            history[steps] = current

        taken = torch.stack(actions)
        segment.actions[:] = taken.numpy()[:, self.rows]
        segment.log_probs[:] = distribution.log_prob(torch.stack(outputs), taken).numpy()[:, self.rows]
        segment.final_observations = self.observer.take_finals()
        self._refuse_unusable(segment)
        episodes = self.episodes.finished_in(segment)
        segment.lanes = self._lane_states()
        return segment, episodes

    def close(self) -> None:
        self.stepper.close()

    def _rows(self, envs: range, origin: int | None = None) -> slice:
        origin = self.envs.start if origin is None else origin
        return slice(envs.start - origin, envs.stop - origin)

    def _blank_segment(self, steps: int, round: int, version: int) -> Segment:
        shape = steps, len(self.envs)
        return Segment(
            round=round,
            version=version,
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

    def _refuse_unusable(self, segment: Segment) -> None:
        faults = {"a reward that is not finite": ~np.isfinite(segment.rewards)}
        for leaf, seen, finals in zip(
            self.observer.leaves, segment.observations, segment.final_observations, strict=True
        ):
            unusable = leaf.unusable(seen)
            unusable[1:][segment.truncated] |= leaf.unusable(finals)
            faults[f"an {leaf.label} that is not finite, or lies outside its space"] = unusable
        for fault, where in faults.items():
            if where.any():
                t, row = np.argwhere(where)[0]
                step = segment.round * len(segment.rewards) + t
                raise RunError(
                    f"{self.name} gave {fault}, in environment {self.envs[row]} at its step {step}."
                )

    @contextlib.contextmanager
    def _blame(self) -> Iterator[None]:
        """Carry the traceback as text, so that it reads the same from a Ray worker as from this process."""
        try:
            yield
        except Exception as error:
            trace = "".join(traceback.format_exception(error)).rstrip()
            raise RunError(
                f"{self.name} failed among environments {self.envs[0]}-{self.envs[-1]}:\n{trace}"
            ) from None
