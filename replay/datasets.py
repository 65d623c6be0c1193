"""Open datasets in the forms that users have them, as tables of columns. Nothing in them is ever run."""

import contextlib
import json
import os
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from callboard.core import names
from callboard.core.errors import InputError
from callboard.core.spaces import Array

SUFFIXES = (".hdf5", ".h5", ".hdf", ".npz")
KEYS = ("observations", "actions", "rewards", "terminals", "terminations", "timeouts", "truncations")


class Table(NamedTuple):
    """An episode or a file. A column has a `shape` and can be sliced, or is a mapping or tuple of such."""

    where: str
    columns: Mapping[str, Any]


@dataclass(frozen=True)
class Dataset:
    name: str
    tables: Iterator[Table]
    spaces: tuple[Any, Any] | None = None  # Gymnasium's, where the dataset declares them.
    reference_scores: tuple[float, float] | None = None  # Of a random policy and of an expert.


def open_dataset(dataset: Any) -> Dataset:
    """A file, a folder of files, a Minari folder or local id, or an iterable of episodes."""
    if not isinstance(dataset, str):
        if isinstance(dataset, Mapping):
            dataset = [dataset]
        if not isinstance(dataset, Iterable):
            raise InputError(
                f"dataset must be a path, a Minari id or an iterable of episodes; got {dataset!r}."
            )
        return Dataset("(episodes that were given from Python)", _episodes(dataset, "episode"))
    path = Path(dataset).expanduser()
    if not os.path.lexists(path):
        root = minari_root()
        if not os.path.lexists(path := root / dataset):
            raise InputError(f"There is no dataset at {dataset}, and no Minari dataset of that id in {root}.")
    for folder in (
        (path / "data", path, path.parent) if path.is_dir() or path.name == "main_data.hdf5" else ()
    ):
        if (
            (folder / "metadata.json").is_file()
            and (folder != path.parent or path.is_file())
            and _is_minari(folder)
        ):
            return _minari(dataset, folder)
    if not path.is_dir():
        return Dataset(dataset, _files([path]))
    files = sorted(each for each in path.iterdir() if each.suffix.lower() in SUFFIXES and each.name[0] != ".")
    if not files:
        raise InputError(f"{path} holds no Minari dataset, and no file that ends in {', '.join(SUFFIXES)}.")
    return Dataset(dataset, _files(files))


def minari_root() -> Path:
    """Minari's own function for this would create the folder."""
    return Path(os.environ.get("MINARI_DATASETS_PATH", "~/.minari/datasets")).expanduser()


@contextlib.contextmanager
def reading(where: object) -> Iterator[None]:
    """Libraries raise errors of every kind over a damaged file."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {error}".partition("\n")[0][:300]
        raise InputError(f"{where} is damaged or cut short, or can't be read ({cause}).") from error


def _episodes(episodes: Iterable[Any], label: str) -> Iterator[Table]:
    for index, episode in enumerate(episodes):
        if not isinstance(episode, Mapping):
            episode = {key: getattr(episode, key) for key in KEYS if hasattr(episode, key)}
        yield Table(f"{label} {index}", episode)


def _is_minari(folder: Path) -> bool:
    """A folder of plain files may have a `metadata.json` of the user's own."""
    return (folder / "main_data.hdf5").exists() or not any(
        each.suffix in SUFFIXES for each in folder.iterdir()
    )


def _minari(name: str, folder: Path) -> Dataset:
    with names.needing("datasets", "A Minari dataset"):
        from minari.dataset.minari_storage import MinariStorage

    with reading(folder):
        metadata = json.loads((folder / "metadata.json").read_bytes())
        for key in ("observation_space", "action_space"):
            if key not in metadata:  # Minari would build the environment that the file names.
                raise InputError(
                    f"{folder / 'metadata.json'} has no {key}. Write it anew with a current Minari."
                )
        storage = MinariStorage.read(folder)
        spaces = storage.observation_space, storage.action_space
        low, high = (metadata.get(f"ref_{edge}_score") for edge in ("min", "max"))
        scores = None if low is None or high is None or low == high else (float(low), float(high))

    def tables() -> Iterator[Table]:
        with reading(folder):
            yield from _episodes(storage.get_episodes(range(storage.total_episodes)), f"{folder}, episode")

    return Dataset(name, tables(), spaces, scores)


def _files(paths: list[Path]) -> Iterator[Table]:
    """A file's first bytes say what it is, whatever its name."""
    for path in paths:
        with reading(path), path.open("rb") as file:
            start = file.read(4)
            if not start:
                raise InputError(f"{path} is empty.")
            if start.startswith(b"PK"):
                with zipfile.ZipFile(file) as archive:
                    yield Table(str(path), _npz(archive))
                continue
            with names.needing("datasets", f"{path}, which is no .npz file,"):
                import h5py

            if not h5py.is_hdf5(path):
                raise InputError(f"{path} is neither an HDF5 nor an .npz file.")
            with h5py.File(path, "r") as hdf5:
                yield Table(str(path), hdf5)


def _npz(archive: zipfile.ZipFile) -> dict[str, Any]:
    """A key such as `observations/position` is a part of a nested observation."""
    columns: dict[str, Any] = {}
    for member in archive.namelist():
        *parents, key = member.removesuffix(".npy").split("/")
        node = columns
        for parent in parents:
            node = node.setdefault(parent, {})
        is_needed = member.endswith(".npy") and [*parents, key][0] in KEYS
        node[key] = _NpyColumn(archive.open(member)) if is_needed else None
    return columns


class _NpyColumn:
    """`numpy.load` reads a member of an archive whole, which would hold the data twice."""

    def __init__(self, file: IO[bytes]) -> None:
        formats = np.lib.format
        read_header = (
            formats.read_array_header_1_0
            if formats.read_magic(file) == (1, 0)
            else formats.read_array_header_2_0
        )
        self.shape, self.is_transposed, self.dtype = read_header(file)
        self.file, self.start = file, file.tell()
        self.whole: Array | None = None

    def __getitem__(self, rows: slice) -> Array:
        if self.is_transposed:
            if self.whole is None:
                self.whole = np.frombuffer(self.file.read(), self.dtype).reshape(self.shape, order="F")
            return self.whole[rows]
        first, stop, _ = rows.indices(self.shape[0])
        row_bytes = int(np.prod(self.shape[1:])) * self.dtype.itemsize
        self.file.seek(self.start + first * row_bytes)
        data = self.file.read((stop - first) * row_bytes)
        return np.frombuffer(data, self.dtype).reshape(stop - first, *self.shape[1:])
