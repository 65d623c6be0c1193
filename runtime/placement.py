"""Settings that decide where a job happens. They are given afresh at each start, and are not stored."""

from typing import Literal

from callboard.core.settings import setting, settings


@settings
class Cluster:
    actors: int | None = setting(
        None, "most actor processes; 0 runs without Ray (default: one for each CPU)", min=0, max=65_536
    )
    address: str | None = setting(
        None, "a Ray cluster to join, as HOST:PORT or auto (default: a private one)"
    )
    actors_on: tuple[str, ...] = setting((), "what an actor's node must have: LABEL=VALUE or RESOURCE")
    wait_seconds: float = setting(600.0, "how long to wait for a node that fits", above=0, max=10**9)
    silence_seconds: float = setting(30.0, "after how long a silent process counts as lost", min=1, max=10**6)
    include: tuple[str, ...] = setting(
        (), "data files, folders or patterns that workers need beside your code"
    )
    quiet: bool = setting(False, "show no progress")


@settings
class Placement:
    out: str | None = setting(None, "the run folder (default: a new one under runs/)")
    device: Literal["auto", "cpu", "cuda"] = setting("auto", "where the learner runs; auto prefers a GPU")
    learner_on: tuple[str, ...] = setting((), "what the learner's node must have: LABEL=VALUE or RESOURCE")
    buffers_on: tuple[str, ...] = setting((), "what a buffer's node must have: LABEL=VALUE or RESOURCE")
    metrics_port: int | None = setting(None, "serve Prometheus metrics on this port", min=1, max=65_535)
    metrics_host: str = setting("127.0.0.1", "the address that the metrics are served on")
    tensorboard: bool = setting(False, "also write the metrics for TensorBoard, into the run folder")


@settings
class Recovery:
    resume: bool = setting(False, "continue the run in --out, if there is one")
    checkpoint_seconds: float = setting(
        60.0, "time between checkpoints; with 0 there is one only at the end", min=0, max=10**9
    )
    rebuild_seconds: float = setting(
        60.0,
        "longest replay of an episode to rebuild its lane; past it the lane starts afresh",
        min=0,
        max=10**9,
    )
    on_env_error: Literal["stop", "restart"] = setting(
        "stop", "what to do when an environment fails or hangs"
    )
    env_restarts: int = setting(10, "most restarts, after which the run stops", min=0, max=10**9)
