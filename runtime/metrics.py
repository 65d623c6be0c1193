"""A run's figures, kept up to date for `metrics.jsonl`, the terminal and Prometheus."""

import statistics
import time
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import Any

import numpy as np

from callboard.actors.episodes import Episode
from callboard.core.spaces import Array
from callboard.core.specs import ReplaySpec
from callboard.runtime.catalogue import CATALOGUE, ROLES
from callboard.runtime.health import Health
from callboard.runtime.planning import Plan
from callboard.runtime.team import Standing

POSITION = "steps", "updates", "episodes"
COUNTERS = [key for each in CATALOGUE if each.kind == "counter" for key, _ in each.series()]
RECENT = 100  # Episodes, for their means.


class Metrics:
    """A line gives the run's position, which goes back with it to a checkpoint. `done` never does.

    It holds all that has been done since this driver began, which is what a Prometheus counter must be.
    """

    latest: dict[str, float]

    def __init__(self, plan: Plan, health: Health) -> None:
        self.plan, self.health, self.spec = plan, health, plan.algorithm.buffer(plan.task)
        self.done: dict[str, float] = dict.fromkeys(COUNTERS, 0)
        self.history = deque[tuple[float, dict[str, float]]](maxlen=30)  # Of `done`, at the last reports.
        self._available: dict[str, float] = dict.fromkeys(ROLES, 0)  # Seconds, to work or to wait in.
        self._carried: dict[str, float] = {}  # From the drivers before.
        self._start = time.monotonic()
        self.restore(None)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def record(self, standing: Standing, before: Standing) -> None:
        done, effort, now = self.done, standing.effort, time.monotonic()
        for collected in standing.collected:
            self._episodes += len(collected.episodes)
            self._recent.extend(collected.episodes)
            done["episodes"] += len(collected.episodes)
            done["actors_work_seconds"] += collected.seconds
            done["actors_moved_bytes"] += collected.bytes
            for sums in collected.infos:
                for name, (total, count) in sums.items():
                    self._infos[name] += total, count
        done["steps"] += standing.steps - before.steps
        done["updates"] += standing.updates - before.updates
        done["learner_work_seconds"] += effort.learner_seconds
        done["buffers_work_seconds"] += effort.buffer_seconds
        done["learner_moved_bytes"] += effort.bytes
        for role, processes in zip(ROLES, (self.health.actors, self.spec.shards, 1), strict=True):
            self._available[role] += processes * (now - self.health.last_round)
            waited = self._available[role] - done[f"{role}_work_seconds"]  # Work is booked by the round.
            done[f"{role}_wait_seconds"] = max(done[f"{role}_wait_seconds"], waited)
        self.health.last_round = now

    def report(self, standing: Standing, evaluated: Mapping[str, float]) -> dict[str, float]:
        line: dict[str, float] = {
            "steps": standing.steps,
            "updates": standing.updates,
            "episodes": self._episodes,
        }
        line["seconds"] = self.seconds
        for name in ("steps", "updates"):
            gained, spent = line[name] - self.latest[name], line["seconds"] - self.latest["seconds"]
            line[f"{name}_per_second"] = gained / spent
        if self._recent:
            line["episode_return"] = statistics.fmean(episode.total_reward for episode in self._recent)
            line["episode_length"] = statistics.fmean(episode.length for episode in self._recent)
        line |= {name: float(total / count) for name, (total, count) in self._infos.items()}
        self._infos.clear()
        line |= {**evaluated, **standing.metrics, "weight_version": standing.rounds}
        line["progress_ratio"] = min(standing.progress / self.plan.task.steps, 1)
        if isinstance(self.spec, ReplaySpec):
            line["replay_transitions"] = min(standing.steps, self.spec.capacity)
            line["replay_ratio"] = standing.updates * self.spec.batch_size / max(standing.steps, 1)
        figures = self.health.figures()
        self.done |= {key: figures[key] for key in COUNTERS if key in figures}
        totals = {key: self.done[key] + self._carried.get(key, 0) for key in COUNTERS if key not in POSITION}
        # Other threads read these, so they are replaced whole.
        self.latest = line | figures | totals
        self.history = deque([*self.history, (time.monotonic(), dict(self.done))], self.history.maxlen)
        return self.latest

    def lately(self) -> tuple[float, dict[str, float]]:
        """The time that the last reports span, and what `done` gained in it.

        The first round is left out where there are others, since it warms up.
        """
        history = list(self.history) or [(0, self.done)]
        (start, first), (end, last) = history[1 if len(history) > 2 else 0], history[-1]
        return end - start, {key: last[key] - first[key] for key in last}

    def save(self) -> tuple[Any, ...]:
        return self.latest, self._episodes, list(self._recent), self.seconds

    def restore(self, saved: tuple[Any, ...] | None, is_resume: bool = False) -> None:
        """The clock goes on from the checkpoint after a resume. Within one start it never goes back."""
        blank = dict.fromkeys([*POSITION, "seconds"], 0)
        latest, self._episodes, recent, seconds = saved or (blank, 0, [], 0)
        self._recent = deque((Episode(*each) for each in recent), maxlen=RECENT)
        self._infos: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
        self.latest = dict(latest)
        if is_resume:
            self._start, self._carried = self._start - seconds, dict(latest)
