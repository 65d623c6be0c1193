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

POLICY = "policy.safetensors"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def begin(self, config: Mapping[str, Any]) -> None:
        """Of two runs that were given the same empty folder, only one gets past here."""
        try:
            with (self.path / "config.toml").open("xb") as file:
                tomli_w.dump(config, file)
        except FileExistsError as error:
            raise InputError(f"Another run has just begun in {self.path}. Choose another --out.") from error

    def append_metrics(self, line: Mapping[str, float]) -> None:
        with self._writing("metrics.jsonl") as path, path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def finish(self, policy: bytes, summary: Mapping[str, Any]) -> None:
        for name, content in (
            (POLICY, policy),
            ("summary.json", f"{json.dumps(summary, indent=2)}\n".encode()),
        ):
            with self._writing(f".{name}.partial") as partial:
                with partial.open("wb") as file:
                    file.write(content)
                    file.flush()
                    os.fsync(file.fileno())
                partial.replace(self.path / name)

    @contextlib.contextmanager
    def _writing(self, name: str) -> Iterator[Path]:
        try:
            yield self.path / name
        except OSError as error:
            raise RunError(f"Can't write {self.path / name}: {error.strerror}.") from error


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
