"""Serve a run's metrics to Prometheus. A scrape reads what is there, and waits for nothing."""

import contextlib
import re
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from callboard.core.errors import InputError
from callboard.runtime.catalogue import CATALOGUE, OWN_KEYS, Declared
from callboard.runtime.metrics import Metrics


class Endpoint:
    def __init__(self, metrics: Metrics, run: str) -> None:
        self.metrics = metrics
        self.run = run.encode(errors="replace").decode()  # A folder's name is any bytes.

    def collect(self) -> Iterator[Metric]:
        metrics, names = self.metrics, set()
        done = metrics.history[-1][1] if metrics.history else metrics.done
        values, helps = metrics.latest | done | metrics.health.figures(), metrics.plan.algorithm.metrics
        unknown = "A number from the environment's info, or from the learner"
        for each in (
            *CATALOGUE,
            *(Declared(key, helps.get(key, unknown)) for key in values if key not in OWN_KEYS),
        ):
            name = f"callboard_{re.sub(r'[^A-Za-z0-9_]', '_', each.name)}"
            series = [
                (values[key], {"run": self.run, **labels}) for key, labels in each.series() if key in values
            ]
            if series and each.kind != "rate" and name not in names:
                names.add(name)
                kind = CounterMetricFamily if each.kind == "counter" else GaugeMetricFamily
                family = kind(name, each.help, labels=list(series[0][1]))
                for value, labels in series:
                    family.add_metric(list(labels.values()), value)
                yield family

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
