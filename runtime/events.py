"""Write each line of metrics for TensorBoard too."""

import time
from collections.abc import Mapping
from pathlib import Path

from callboard.core import names
from callboard.runtime.catalogue import CATALOGUE

with names.needing("tensorboard", "--tensorboard"):
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.compat.proto.summary_pb2 import Summary, SummaryMetadata
    from tensorboard.summary.writer.event_file_writer import EventFileWriter


class Events:
    def __init__(self, folder: Path, unit: str, learners: Mapping[str, str]) -> None:
        """`learners` are the algorithm's own metrics, with their descriptions."""
        self.folder, self.unit = folder, unit
        self.writer: EventFileWriter | None = None
        self.tags = {key: ("run", each.help) for each in CATALOGUE for key, _ in each.series()}
        self.tags |= {key: ("learner", help) for key, help in learners.items()}

    def begin(self, step: int) -> None:
        """TensorBoard drops what it has beyond `step`, since those rounds will be done again."""
        self.writer = self.writer or EventFileWriter(str(self.folder), flush_secs=5)
        self._add(step + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, line: Mapping[str, float]) -> None:
        summary = Summary()
        for key, value in line.items():
            section, help = self.tags.get(key, ("environment", ""))
            metadata = SummaryMetadata(summary_description=help)
            summary.value.add(tag=f"{section}/{key}", simple_value=value, metadata=metadata)
        self._add(int(line[self.unit]), summary=summary)

    def close(self) -> None:
        if self.writer:
            self.writer.close()

    def _add(self, step: int, **content: object) -> None:
        assert self.writer
        self.writer.add_event(Event(wall_time=time.time(), step=step, **content))
