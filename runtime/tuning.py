"""Run trials on Ray Tune, which shares out the cluster and stops the poor ones.

A trial is an ordinary driver, in a process of its own on this machine. So its folder needs no shared disk,
and its actors are not caught in Tune's placement group.
"""

import contextlib
import functools
import logging
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from callboard.core import machine, names
from callboard.core.errors import InputError
from callboard.runtime import cluster, signals
from callboard.runtime.hosts import LocalHost
from callboard.runtime.placement import Cluster
from callboard.runtime.ray_host import SHARE

with names.needing("sweep", "A sweep"):
    import ray
    from ray import cloudpickle, tune

TENTHS, FIRST_CUT, SURVIVORS = 10, 2, 2  # After 2, 4 and 8 tenths of its length, one trial in two goes on.
LOOK_SECONDS = 1.0
QUIET = {
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_DISABLE_STRICT_METRIC_CHECKING": "1",
    "RAY_AIR_NEW_OUTPUT": "0",
}
CHILD = "import pickle, sys; sys.path[:] = pickle.load(sys.stdin.buffer); pickle.load(sys.stdin.buffer)()"


@dataclass(frozen=True)
class Trial:
    name: str
    job: Callable[[], object] | None  # None for one that has ended, whose scores still count.
    scores: Callable[[], list[float | None]]  # At each tenth of its length that it has reached.
    log: Path


class _Watch(tune.Trainable):
    """Each step gives one more tenth of a trial, or after a while nothing new, so that Tune can end it."""

    def setup(self, config: dict[str, Any], **given: Any) -> None:
        job, self.scores, log = given["trials"][config["index"]]
        self.tenths, self.process = 0, None
        if job:
            gpus = {"CUDA_VISIBLE_DEVICES": os.environ["CUDA_VISIBLE_DEVICES"]} if ray.get_gpu_ids() else {}
            with log.open("ab") as file:
                self.process = subprocess.Popen(
                    [sys.executable, "-P", "-c", CHILD],
                    stdin=subprocess.PIPE,
                    stdout=file,
                    stderr=file,
                    cwd=given["folder"],
                    env=given["environment"] | gpus,
                    start_new_session=True,
                )
            assert self.process.stdin
            self.process.stdin.write(job)
            self.process.stdin.flush()

    def step(self) -> dict[str, Any]:
        code, scores = self.process.poll() if self.process else 0, self.scores()
        if self.tenths < min(len(scores), TENTHS - 1):
            score, self.tenths = scores[self.tenths], self.tenths + 1
            return {"tenths": self.tenths} | ({} if score is None else {"score": score})
        if code is None and self.process:
            with contextlib.suppress(subprocess.TimeoutExpired):
                self.process.wait(LOOK_SECONDS)
        return {"done": code is not None, "code": code}

    def cleanup(self) -> None:
        if self.process:
            self.process.terminate()
            self.process.wait()
            self.process = None  # Ray's signal could interrupt its finaliser at the exit, noisily.


def _until_orphaned(job: Callable[[], object]) -> None:
    def watch() -> None:
        os.read(sys.stdin.fileno(), 1)
        os.kill(os.getpid(), signal.SIGTERM)

    threading.Thread(target=watch, daemon=True).start()
    job()


def run(
    trials: list[Trial],
    where: Cluster,
    device: str,
    stop_early: bool,
    ended: Callable[[str, int | None], None],
) -> None:
    """`ended` is given each trial's name and exit status, which is None if it was stopped for its score."""
    left = set(range(len(trials)))

    class Listener(tune.Callback):
        def on_trial_complete(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            hear(trial.config["index"], trial.last_result.get("code"))

        def on_trial_error(self, iteration: int, trials: Any, trial: Any, **_: Any) -> None:
            hear(trial.config["index"], 1)

    def hear(index: int, code: int | None) -> None:
        left.remove(index)
        if trials[index].job:
            ended(trials[index].name, code)

    path = cloudpickle.dumps([str(Path(each).absolute()) for each in sys.path])
    packed = [
        (t.job and path + cloudpickle.dumps(functools.partial(_until_orphaned, t.job)), t.scores, t.log)
        for t in trials
    ]
    given = {"trials": packed, "folder": Path.cwd(), "environment": dict(os.environ)}
    halving = tune.schedulers.ASHAScheduler("tenths", "score", "max", TENTHS, FIRST_CUT, SURVIVORS)
    with (
        _shared_out(where, device) as (needs, most),
        tempfile.TemporaryDirectory() as scratch,
        mock.patch.dict(os.environ, QUIET),
        _terminable(),
    ):
        logging.getLogger("ray.tune").setLevel(logging.CRITICAL)
        tune.Tuner(
            tune.with_resources(tune.with_parameters(_Watch, **given), needs),
            param_space={"index": tune.grid_search(sorted(left))},
            tune_config=tune.TuneConfig(
                scheduler=halving if stop_early else None, max_concurrent_trials=most
            ),
            run_config=tune.RunConfig(
                storage_path=scratch,
                verbose=0,
                callbacks=[Listener()],
                checkpoint_config=tune.CheckpointConfig(checkpoint_at_end=False),
            ),
        ).fit()
    if left:  # Tune has met Ctrl-C by ending its trials in order.
        raise KeyboardInterrupt


@contextlib.contextmanager
def _shared_out(where: Cluster, device: str) -> Iterator[tuple[Any, int]]:
    """What Tune reserves for a trial, and how many run at once: no more than all have room for."""
    cpus = (where.actors or 0) + 1
    if not where.address:
        gpus = int(LocalHost().nodes()[0]["GPU"]) * (device != "cpu")
        most = min(max(machine.cpus() // cpus, 1), gpus or sys.maxsize)
        with cluster.embedded(most, gpus, agents=True):
            yield {"CPU": 1, "GPU": min(gpus, 1)}, most
        return
    with contextlib.nullcontext() if cluster.connected() else cluster.joined(where.address):
        free = ray.available_resources()
        gpus = int(free.get("GPU", 0)) * (device != "cpu")
        most = min(max(int(free.get("CPU", 0)) // cpus, 1), gpus or sys.maxsize)
        here = f"node:{ray.util.get_node_ip_address()}"
        if here not in ray.cluster_resources():
            raise InputError(f"A sweep must be started on a node of the cluster at {where.address}.")
        yield tune.PlacementGroupFactory([{here: SHARE}]), most


@contextlib.contextmanager
def _terminable() -> Iterator[None]:
    """SIGTERM ends the trials as Ctrl-C does."""
    received = []

    def handle(number: int, _: object) -> None:
        received.append(number)
        signal.raise_signal(signal.SIGINT)

    with signals.handled(handle, signal.SIGTERM):
        try:
            yield
        finally:
            if received:
                raise SystemExit(128 + signal.SIGTERM)
