"""The files of a run. The driver alone writes them, and never over an earlier run's."""

import contextlib
import itertools
import json
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import tomli_w

from callboard.core.errors import InputError, RunError

CONFIG, POLICY, BEST = "config.toml", "policy.safetensors", "best.safetensors"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, config: Mapping[str, Any]) -> None:
        """Of two runs that were given the same empty folder, only one gets past here."""
        try:
            with (self.path / CONFIG).open("xb") as file:
                tomli_w.dump(config, file)
        except FileExistsError as error:
            raise InputError(f"Another run has just begun in {self.path}. Choose another --out.") from error

    def append_metrics(self, line: Mapping[str, float]) -> None:
        with _writing(self.path / "metrics.jsonl"), (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps(line) + "\n")

    def write(self, name: str, content: bytes) -> None:
        with replacing(self.path / name) as partial:
            partial.write_bytes(content)

    def finish(self, summary: Mapping[str, Any]) -> None:
        self.write("summary.json", f"{json.dumps(summary, indent=2)}\n".encode())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A hidden file to write, which takes the place of `path` once it is whole."""
    partial = path.with_name(f".partial-{os.getpid()}-{path.name}")
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.touch()
        try:
            yield partial
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


@contextlib.contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Can't write {path}: {error.strerror or error}.") from error


@contextlib.contextmanager
def reserve(out: str | None, label: str) -> Iterator[RunFolder]:
    """The folder `out`, which must be new or empty, or else the next free `runs/LABEL-N`."""
    try:
        path = _next_free(label) if out is None else Path(out).expanduser()
        is_ours = out is None or not path.exists()
        path.mkdir(parents=True, exist_ok=True)
        if any(path.iterdir()):
            raise InputError(f"{path} is not empty, and a run never overwrites. Choose another --out.")
        if not os.access(path, os.W_OK):
            raise InputError(f"{path} is not writable. Choose another --out.")
    except OSError as error:
        raise InputError(
            f"Can't make the run folder {error.filename}: {error.strerror}. Choose another --out."
        ) from error
    try:
        yield RunFolder(path)
    finally:
        if is_ours and path.is_dir() and not any(path.iterdir()):
            path.rmdir()


def _next_free(label: str) -> Path:
    stem = re.sub(r"[^\w.-]+", "-", label)[:100]
    Path("runs").mkdir(exist_ok=True)
    for number in itertools.count(1):
        path = Path("runs", f"{stem}-{number}")
        with contextlib.suppress(FileExistsError):
            path.mkdir()
            break
    return path
