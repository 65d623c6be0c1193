"""A run's figures, kept up to date for `metrics.jsonl`, the terminal and Prometheus."""

import contextlib
import statistics
import time
from collections import deque
from collections.abc import Iterator, Mapping

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from callboard.actors.episodes import Episode
from callboard.core.errors import InputError
from callboard.runtime.team import Standing

COUNTERS = {
    "steps": "Environment transitions that reached the learner",
    "updates": "Optimiser steps",
    "episodes": "Episodes finished",
}
GAUGES = {
    "seconds": "Time since the run was started",
    "steps_per_second": "Rate of steps since the report before",
    "episode_return": "Mean return of the last 100 episodes, as the environment gave it",
    "episode_length": "Mean length of the last 100 episodes",
}


class Metrics:
    def __init__(self, learner_metrics: Mapping[str, str]) -> None:
        self.descriptions = COUNTERS | GAUGES | dict(learner_metrics)
        self.latest: dict[str, float] = dict.fromkeys([*COUNTERS, "seconds"], 0)
        self._start = time.monotonic()
        self._episodes, self._recent = 0, deque[Episode](maxlen=100)

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._start

    def record(self, standing: Standing) -> None:
        self._episodes += len(standing.episodes)
        self._recent.extend(standing.episodes)

    def report(self, standing: Standing) -> dict[str, float]:
        seconds = self.seconds
        line = {
            "steps": standing.steps,
            "updates": standing.updates,
            "episodes": self._episodes,
            "seconds": seconds,
            "steps_per_second": (standing.steps - self.latest["steps"]) / (seconds - self.latest["seconds"]),
        }
        if self._recent:
            line["episode_return"] = statistics.fmean(episode.total_reward for episode in self._recent)
            line["episode_length"] = statistics.fmean(episode.length for episode in self._recent)
        self.latest = line | standing.metrics  # Replaced whole, since a scrape reads it from another thread.
        return self.latest

    def collect(self) -> Iterator[Metric]:
        for name, value in self.latest.items():
            family = CounterMetricFamily if name in COUNTERS else GaugeMetricFamily
            yield family(f"callboard_{name}", self.descriptions[name], value)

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
