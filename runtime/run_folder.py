"""The files of a run. The driver alone writes them, and never over an earlier run's."""

import contextlib
import fcntl
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import filelock
import tomli_w

from callboard.core.errors import InputError, RunError

if TYPE_CHECKING:
    from callboard.runtime.events import Events

CONFIG, POLICY, BEST = "config.toml", "policy.safetensors", "best.safetensors"
METRICS, SUMMARY, STATUS, LOCK = "metrics.jsonl", "summary.json", "status.json", ".lock"
CHECKPOINTS, TENSORBOARD, PARTIAL = "checkpoints", "tensorboard", ".partial-"
INITIAL = f"{CHECKPOINTS}/initial.safetensors"  # A copy of the policy of --init-from.
SWEEP = "sweep.json"
TAIL_BYTES = 2**20
PathLike = str | os.PathLike[str]


class CannotWrite(RunError):
    pass


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.events: Events | None = None

    def begin(self, config: Mapping[str, Any], metrics_bytes: int, position: int) -> None:
        """Lines that came after the checkpoint go, since their rounds will be done again."""
        self.write(CONFIG, tomli_w.dumps(config).encode())
        if (self.path / METRICS).exists():
            with _writing(self.path / METRICS), (self.path / METRICS).open("r+b") as file:
                file.truncate(file.read(metrics_bytes).rfind(b"\n") + 1)
        (self.path / SUMMARY).unlink(missing_ok=True)
        if self.events:
            self.events.begin(position)

    def append_metrics(self, line: Mapping[str, float]) -> None:
        with _writing(self.path / METRICS), (self.path / METRICS).open("a") as file:
            file.write(json.dumps(line) + "\n")
        if self.events:
            self.events.add(line)

    def sync_metrics(self) -> int:
        """Gives their size."""
        with _writing(self.path / METRICS), (self.path / METRICS).open("ab") as file:
            os.fsync(file.fileno())
            return file.tell()

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as partial:
            partial.write_bytes(content)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self.write(SUMMARY, f"{json.dumps(summary, indent=2)}\n".encode())


@contextlib.contextmanager
def replacing(path: Path, sync: bool = True) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(f"{PARTIAL}{os.getpid()}-{path.name}")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        try:
            yield partial
            if sync:
                _sync(partial)
            partial.replace(path)
            if sync:  # Or after a power cut, a file that was written later might exist without this one.
                _sync(path.parent)
        finally:
            partial.unlink(missing_ok=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise CannotWrite(f"Can't write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def reserve(out: str | None, label: str, resume: bool) -> Iterator[RunFolder]:
    """The folder must be empty, or hold a run to `resume`."""

    def refuse(path: Path) -> None:
        if not (resume and is_run(path)):
            remedy = "Choose another --out" + ", or add --resume" * is_run(path)
            raise InputError(f"{path} is not empty, and a run never overwrites. {remedy}.")

    with claimed(out, label, refuse) as path:
        for pattern in (STATUS, f"{PARTIAL}*", f"{CHECKPOINTS}/{PARTIAL}*"):  # Of a driver that was killed.
            for file in path.glob(pattern):
                file.unlink()
        yield RunFolder(path)


@contextlib.contextmanager
def claimed(out: str | None, label: str, refuse: Callable[[Path], None]) -> Iterator[Path]:
    """The folder `out`, or else the next free `runs/LABEL-N`, locked. `refuse` sees one that has content."""
    try:
        path = _next_free(label) if out is None else Path(out).expanduser()
        is_ours = out is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        if _content(path) and not (path / LOCK).exists():  # A folder of the user's gets no lock file.
            refuse(path)
        lock = filelock.UnixFileLock(path / LOCK, timeout=0.5)  # `is_locked` holds it for a moment.
        lock.acquire()
    except filelock.Timeout:
        raise InputError(
            f"Another driver is running in {path}. Wait for it, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(
            f"Can't make the run folder {error.filename}: {error.strerror}. Choose another --out."
        ) from error
    try:
        if _content(path):
            refuse(path)
        yield path
    finally:
        if path.is_dir() and not _content(path):
            (path / LOCK).unlink(missing_ok=True)
            if is_ours:
                path.rmdir()
        lock.release()


def _content(path: Path) -> list[str]:
    return [each.name for each in path.iterdir() if each.name != LOCK and not each.name.startswith(PARTIAL)]


def last_line(file: Path) -> bytes:
    """The last one that is whole, if there is any."""
    if not file.exists():
        return b""
    with file.open("rb") as stream:
        stream.seek(max(file.stat().st_size - TAIL_BYTES, 0))
        return next((line for line in reversed(stream.readlines()) if line.endswith(b"\n")), b"")


def is_locked(path: Path) -> bool:
    """Whether a driver has the folder. This only reads."""
    try:
        with (path / LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except (BlockingIOError, FileNotFoundError) as error:
        return isinstance(error, BlockingIOError)
    return False


def is_run(path: Path) -> bool:
    """A `config.toml` alone may be the user's own, and a sweep has that of its best run."""
    has_records = any((path / name).exists() for name in (LOCK, METRICS, CHECKPOINTS))
    return has_records and (path / CONFIG).is_file() and not (path / SWEEP).exists()


def _next_free(label: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", label)[:100]
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
