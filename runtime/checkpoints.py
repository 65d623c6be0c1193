"""A run's checkpoints on disk. Each appears whole or not at all, and costs only what is new.

`round-N.checkpoint` is the SHA-256 of a msgpack map, followed by that map. It names the pieces that hold
its buffers. A piece is a msgpack map too, lies under its own SHA-256, and may serve several checkpoints.
"""

import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from callboard.core import wire
from callboard.core.errors import InputError, RunError
from callboard.runtime.run_folder import replacing

FORMAT, KEPT, DIGEST_BYTES = 1, 2, 32


class Stored(NamedTuple):
    """One shard: the position that it had reached, and each piece's name with its `Piece.until`."""

    head: int
    pieces: list[tuple[str, int]]


class Checkpoint(NamedTuple):
    state: dict[str, Any]
    shards: list[Stored]

    def piece_names(self) -> set[str]:
        return {name for shard in self.shards for name, _ in shard.pieces}


class Damaged(RunError):
    pass


class Checkpoints:
    def __init__(self, folder: Path, warn: Callable[[str], None]) -> None:
        self.folder, self.warn = folder, warn
        self.pieces: dict[Path, set[str]] = {}  # Of the checkpoints that have been read or written.

    def newest(self) -> Checkpoint | None:
        """The newest one that is whole. None stands for the run's start, which comes before the first."""
        files = self._files()
        for index, file in enumerate(reversed(files)):
            try:
                checkpoint = self._read(file)
                for name in self.pieces[file]:
                    self.read_piece(name)
            except Damaged as error:
                self.warn(f"The checkpoint {file} is damaged: {error}.")
            else:
                return self._fall_back(files[len(files) - index :], "the one before", checkpoint)
        if len(files) >= KEPT:
            raise InputError(
                f"No checkpoint in {self.folder} is whole. To run again from the start, remove it."
            )
        return self._fall_back(files, "the run's start", None)

    def write(self, round: int, checkpoint: Checkpoint) -> None:
        file = self.folder / f"round-{round:012}.checkpoint"
        content = wire.pack({"format": FORMAT, **checkpoint._asdict()})
        with replacing(file) as partial, partial.open("wb") as stream:
            stream.writelines([hashlib.sha256(content.data).digest(), content.data])
        self.pieces[file] = checkpoint.piece_names()

    def write_piece(self, frame: wire.Frame) -> str:
        name = hashlib.sha256(frame.data).hexdigest()
        with replacing(self.folder / f"{name}.piece") as partial:
            partial.write_bytes(frame.data)
        return name

    def read_piece(self, name: str) -> wire.Frame:
        if not re.fullmatch("[0-9a-f]{64}", name):
            raise Damaged("it names a piece that can't be ours")
        frame = _load(self.folder / f"{name}.piece")
        if hashlib.sha256(frame.data).hexdigest() != name:
            raise Damaged(f"its piece {name[:12]}… has changed")
        return frame

    def prune(self) -> None:
        """Remove old checkpoints, and whatever those that stay do not need."""
        files = self._files()
        for file in files[:-KEPT]:
            file.unlink()
            self.pieces.pop(file, None)
        for file in set(files[-KEPT:]) - self.pieces.keys():
            try:
                self._read(file)
            except Damaged:
                self.pieces[file] = set()
        needed = {name for file in files[-KEPT:] for name in self.pieces[file]}
        for piece in self.folder.glob("*.piece"):
            if piece.stem not in needed:
                piece.unlink()

    def _files(self) -> list[Path]:
        return sorted(self.folder.glob(f"round-{'[0-9]' * 12}.checkpoint"))

    def _read(self, file: Path) -> Checkpoint:
        digest, content = np.split(_load(file), [DIGEST_BYTES])
        if hashlib.sha256(content.data).digest() != digest.tobytes():
            raise Damaged("it is cut off or has changed")
        stored = wire.unpack(content)
        if stored["format"] > FORMAT:
            raise InputError(
                f"{file} has format {stored['format']}, and this Callboard reads up to {FORMAT}. Upgrade it."
            )
        checkpoint = Checkpoint(stored["state"], [Stored(*shard) for shard in stored["shards"]])
        self.pieces[file] = checkpoint.piece_names()
        return checkpoint

    def _fall_back(self, damaged: list[Path], to: str, checkpoint: Checkpoint | None) -> Checkpoint | None:
        for file in damaged:
            file.replace(file.with_suffix(".damaged"))
        if damaged:
            self.warn(f"Falling back to {to}.")
        return checkpoint


def _load(file: Path) -> wire.Frame:
    try:
        return np.fromfile(file, np.uint8)
    except FileNotFoundError:
        raise Damaged(f"its piece {file.name[:12]}… is missing") from None
    except OSError as error:
        raise InputError(f"Can't read {file}: {error.strerror}.") from error
