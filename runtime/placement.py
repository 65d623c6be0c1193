"""Settings that decide where a job happens. They are given afresh at each start, and are not stored."""

from typing import Literal

from callboard.core.settings import setting, settings


@settings
class Cluster:
    actors: int | None = setting(
        None, "actor processes; 0 runs without Ray (default: one for each spare CPU)", min=0, max=65_536
    )
    address: str | None = setting(
        None, "a Ray cluster to join, as HOST:PORT or auto (default: a private one)"
    )
    include: tuple[str, ...] = setting(
        (), "data files, folders or patterns that workers need beside your code"
    )
    quiet: bool = setting(False, "show no progress")


@settings
class Placement:
    out: str | None = setting(None, "the run folder (default: a new one under runs/)")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where the learner runs; auto prefers a GPU")
    metrics_port: int | None = setting(None, "serve Prometheus metrics on this port", min=1, max=65_535)
    metrics_host: str = setting("127.0.0.1", "the address that the metrics are served on")
