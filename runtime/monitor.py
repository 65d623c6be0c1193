"""Keep `status.json` fresh from a thread of its own, which goes on when the run is stuck."""

import contextlib
import json
import threading
import time
from collections.abc import Iterator

from callboard.runtime import diagnosis, run_folder
from callboard.runtime.diagnosis import Diagnosis
from callboard.runtime.metrics import Metrics
from callboard.runtime.stage import Stage

SECONDS = 1.0


class Monitor:
    def __init__(self, stage: Stage, metrics: Metrics, folder: run_folder.RunFolder) -> None:
        self.stage, self.metrics, self.file = stage, metrics, folder.path / run_folder.STATUS

    def diagnose(self) -> Diagnosis:
        health, task = self.stage.health, self.stage.plan.task
        if found := diagnosis.stuck(health.signs(), self.metrics.done):
            return found
        if not (health.actors or task.demonstrations):
            return Diagnosis(
                "nodes", "The run has no actor. It waits for one to start, or for a node with a free CPU.", 1
            )
        return self.limit(health.actors)

    def limit(self, actors: int) -> Diagnosis:
        _, gained = self.metrics.lately()
        return diagnosis.slow(gained, self.stage.plan.task, actors, self.stage.where.actors == 0)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        def keep_writing() -> None:
            while not is_over.wait(SECONDS):
                if self.metrics.history:  # Before that, the folder is no run yet.
                    with (
                        contextlib.suppress(run_folder.CannotWrite),
                        run_folder.replacing(self.file, sync=False) as partial,
                    ):
                        partial.write_text(json.dumps(self._status()))

        is_over = threading.Event()
        thread = threading.Thread(target=keep_writing, name="monitor", daemon=True)
        thread.start()
        try:
            yield
        finally:
            is_over.set()
            thread.join()
            self.file.unlink(missing_ok=True)

    def _status(self) -> dict[str, object]:
        seconds, gained = self.metrics.lately()
        return {
            "written": time.time(),
            "per_second": gained[self.stage.plan.task.unit] / seconds if seconds else 0,
            "health": self.stage.health.figures(),
            "inexact_because": self.stage.health.inexact,
            **self.diagnose()._asdict(),
        }
