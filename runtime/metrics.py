"""A run's figures, kept up to date for `metrics.jsonl`, the terminal and Prometheus."""

import contextlib
import re
import statistics
import time
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from callboard.actors.episodes import Episode
from callboard.core.errors import InputError
from callboard.core.spaces import Array
from callboard.runtime.team import Standing

COUNTERS = {
    "steps": "Environment transitions that reached the learner",
    "updates": "Optimiser steps",
    "episodes": "Episodes finished",
}
GAUGES = {
    "seconds": "Time since the run was started",
    "steps_per_second": "Rate of steps since the report before",
    "updates_per_second": "Rate of updates since the report before",
    "episode_return": "Mean return of the last 100 episodes, as the environment gave it",
    "episode_length": "Mean length of the last 100 episodes",
    "policy_lag": "Versions by which the oldest segment of the last round was behind the learner",
    "checkpoint_seconds": "Time for which the last checkpoint held up the learner",
    "eval_return": "Mean return in the last evaluation",
    "best_eval_return": "Mean return in the best evaluation so far",
    "normalised_score": "The last evaluation, where the dataset's random policy has 0 and its expert 100",
}


class Metrics:
    latest: dict[str, float]

    def __init__(self, learner_metrics: Mapping[str, str]) -> None:
        self.descriptions = COUNTERS | GAUGES | dict(learner_metrics)
        self._start = time.monotonic()
        self.restore(None)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def record(self, standing: Standing) -> None:
        for collected in standing.collected:
            self._episodes += len(collected.episodes)
            self._recent.extend(collected.episodes)
            for sums in collected.infos:
                for name, (total, count) in sums.items():
                    self._infos[name] += total, count

    def report(self, standing: Standing, evaluated: Mapping[str, float]) -> dict[str, float]:
        line = {
            "steps": standing.steps,
            "updates": standing.updates,
            "episodes": self._episodes,
            "seconds": self.seconds,
        }
        for name in ("steps", "updates"):
            line[f"{name}_per_second"] = (line[name] - self.latest[name]) / (
                line["seconds"] - self.latest["seconds"]
            )
        if self._recent:
            line["episode_return"] = statistics.fmean(episode.total_reward for episode in self._recent)
            line["episode_length"] = statistics.fmean(episode.length for episode in self._recent)
        infos = {name: float(total / count) for name, (total, count) in self._infos.items()}
        self._infos.clear()
        # Replaced whole, since a scrape reads it from another thread.
        self.latest = {**line, **evaluated, **infos, **standing.metrics}
        return self.latest

    def save(self) -> tuple[Any, ...]:
        return self.latest, self._episodes, list(self._recent), self.seconds

    def restore(self, saved: tuple[Any, ...] | None, is_resume: bool = False) -> None:
        """The clock goes on from the checkpoint after a resume. Within one start it never goes back."""
        latest, self._episodes, recent, seconds = saved or (
            dict.fromkeys([*COUNTERS, "seconds"], 0),
            0,
            [],
            0,
        )
        self._recent = deque((Episode(*each) for each in recent), maxlen=100)
        self._infos: defaultdict[str, Array] = defaultdict(lambda: np.zeros(2))
        self.latest = dict(latest)
        if is_resume:
            self._start -= seconds

    def collect(self) -> Iterator[Metric]:
        for name, value in self.latest.items():
            family = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            description = self.descriptions.get(name, "Mean of a number in the environment's info")
            yield family(f"callboard_{re.sub(r'[^A-Za-z0-9_]', '_', name)}", description, value)

    @contextlib.contextmanager
    def served(self, host: str, port: int) -> Iterator[None]:
        registry = CollectorRegistry()
        registry.register(self)
        try:
            server, _ = start_http_server(port, host, registry)
        except OSError as error:
            raise InputError(
                f"Can't serve metrics on {host}:{port}: {error.strerror}. "
                "Choose another --metrics-port or --metrics-host."
            ) from error
        with server:
            try:
                yield
            finally:
                server.shutdown()
