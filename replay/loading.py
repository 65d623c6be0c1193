"""Check a dataset's tables against the spaces, and turn them into blocks of demonstrations."""

import dataclasses
import itertools
import mmap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np

from callboard.core.errors import InputError
from callboard.core.messages import Demonstrations
from callboard.core.spaces import MAX_OPTIONS, ActionMap, Array, Leaf, Path, Spaces, is_image
from callboard.replay.datasets import KEYS, Dataset, Table, reading

BLOCK_BYTES = 16 * 2**20
MAX_DEPTH = 16
SLACK = 0.05  # An action may pass its bounds by this share of their range, and is then clipped.


@dataclass
class Loaded:
    spaces: Spaces
    blocks: list[Demonstrations]
    rows: int


def load(dataset: Dataset, spaces: Spaces | None, memory: int) -> Loaded:
    """Without `spaces`, they are the dataset's own, or else the narrowest that hold its data."""
    first = next(dataset.tables, None)
    if first is None:
        raise InputError(f"The dataset {dataset.name} has no episodes.")
    known = spaces or (Spaces.describe(*dataset.spaces) if dataset.spaces else None)
    with reading(first.where):
        spaces = known or _widest_spaces(first)
    leaves = [*map(stored, spaces.features), spaces.action]
    row_bytes = sum(leaf.bytes for leaf in leaves)
    blocks: list[list[Array]] = []
    pieces: list[list[Array]] = []
    rows = waiting = 0
    for table in itertools.chain([first], dataset.tables):
        with reading(table.where):
            reader = _Reader(table, leaves)
            if (rows := rows + reader.rows) * row_bytes > memory:
                raise InputError(
                    f"{dataset.name} needs at least {rows * row_bytes / 2**30:,.1f} GiB, and this "
                    f"machine has {memory / 2**30:,.1f} GiB free. Use a part of it."
                )
            for piece in reader.pieces(max(BLOCK_BYTES // row_bytes, 1)):
                pieces.append(piece)
                waiting += len(piece[0])
                if waiting * row_bytes > BLOCK_BYTES // 2:
                    blocks.append([_mapped(column) for column in zip(*pieces, strict=True)])
                    pieces, waiting = [], 0
    if not rows:
        raise InputError(f"The dataset {dataset.name} has no rows.")
    if pieces:
        blocks.append([np.concatenate(column) for column in zip(*pieces, strict=True)])
    if not known:
        *features, action = (
            _narrowed(leaf, [block[i] for block in blocks], leaf is leaves[-1])
            for i, leaf in enumerate(leaves)
        )
        spaces = Spaces(tuple(features), action)
    loaded, to_network = Loaded(spaces, [], 0), ActionMap(spaces.action).inverse
    while blocks:
        *observations, actions = blocks.pop(0)
        loaded.blocks.append(
            Demonstrations(
                loaded.rows, observations, _mapped([to_network(actions).astype(spaces.blank_actions().dtype)])
            )
        )
        loaded.rows += len(actions)
    return loaded


def _mapped(parts: Sequence[Array]) -> Array:
    """Their rows, in memory that goes back to the system when it is freed. malloc would hold on to it."""
    shape = sum(map(len, parts)), *parts[0].shape[1:]
    memory = mmap.mmap(-1, max(sum(part.nbytes for part in parts), 1), mmap.MAP_PRIVATE)
    return np.concatenate(parts, out=np.ndarray(shape, parts[0].dtype, memory))


def stored(leaf: Leaf) -> Leaf:
    """A network reads float32, so more is not kept."""
    return dataclasses.replace(leaf, dtype="float32") if leaf.dtype == "float64" else leaf


class _Reader:
    """One table. Its last leaf is the action."""

    def __init__(self, table: Table, leaves: list[Leaf]) -> None:
        self.table, self.leaves = table, leaves
        self.paths = [*(("observations", *leaf.path) for leaf in leaves[:-1]), ("actions",)]
        self.columns = [_column(table, path) for path in self.paths]
        self.rows: int = self.columns[-1].shape[0]

    def pieces(self, size: int) -> Iterator[list[Array]]:
        ends = self._episode_ends()
        for path, leaf, column in zip(self.paths, self.leaves, self.columns, strict=True):
            length, *shape = column.shape
            if length not in (self.rows, self.rows + 1, self.rows + len(ends)):
                self._refuse(path, f"has {length:,} rows, and actions has {self.rows:,}")
            if length and [side for side in shape if side != 1] != [side for side in leaf.shape if side != 1]:
                self._refuse(path, f"has rows of shape {tuple(shape)}, and its space has {leaf.shape}")

        for start in range(0, self.rows, size):
            steps, piece = np.arange(start, min(start + size, self.rows)), []
            for path, leaf, column in zip(self.paths, self.leaves, self.columns, strict=True):
                has_finals = column.shape[0] > self.rows + 1  # Each episode's last observation has no action.
                rows = steps + np.searchsorted(ends, steps) if has_finals else steps
                values = np.asarray(column[int(rows[0]) : int(rows[-1]) + 1])
                values = values[rows - rows[0]] if has_finals else values
                piece.append(self._checked(path, leaf, values.reshape(len(rows), *leaf.shape), rows))
            yield piece

    def _episode_ends(self) -> Array:
        """Rewards and flags are optional. Cloning does not use them, but a fault there casts doubt on all."""
        ended = []
        for key in KEYS[2:]:
            if self.table.columns.get(key) is not None:
                column = _column(self.table, (key,))
                if tuple(column.shape) not in ((self.rows,), (self.rows, 1)):
                    self._refuse(
                        (key,), f"has shape {tuple(column.shape)}, and actions has {self.rows:,} rows"
                    )
                for start in range(0, self.rows, BLOCK_BYTES // 8):
                    values = np.ravel(column[start : start + BLOCK_BYTES // 8])
                    if not (finite := np.isfinite(values)).all():
                        self._refuse((key,), f"is not finite in row {start + finite.argmin()}")
                    ended += [] if key == "rewards" else [start + values.nonzero()[0]]
        return np.unique(np.concatenate([*ended, [self.rows - 1]]))

    def _checked(self, path: Path, leaf: Leaf, values: Array, rows: Array) -> Array:
        with np.errstate(all="ignore"):
            cast = values.astype(leaf.dtype)
        flat, kept = values.reshape(len(rows), -1), cast.reshape(len(rows), -1)
        faults = {"is not finite": ~np.isfinite(kept if kept.dtype.kind == "f" else flat)}
        if kept.dtype.kind != "f":
            faults[f"is not of its space's type, {leaf.dtype},"] = kept != flat
        if leaf.low:
            slack = 0 if leaf.kind == "choice" else 2 * SLACK * ActionMap(leaf).scale
            faults[f"lies outside its space, {leaf},"] = (flat < np.subtract(leaf.low, slack)) | (
                flat > np.add(leaf.high, slack)
            )
        for fault, where in faults.items():
            if where.any():
                row, place = np.argwhere(where)[0]
                self._refuse(path, f"{fault} in row {rows[row]}: {flat[row, place]}")
        return cast

    def _refuse(self, path: Path, fault: str) -> NoReturn:
        raise InputError(f"{self.table.where}: {_label(path)} {fault}.")


def _label(path: Path) -> str:
    return "/".join(map(str, path))


def _node(table: Table, path: Path) -> Any:
    """A list has an entry for each step. Files name a tuple's parts `0`, or as Minari does, `_index_0`."""
    node: Any = table.columns
    for depth, key in enumerate(path):
        if isinstance(node, list) and node and isinstance(node[0], Mapping | tuple):
            node = [_node(Table(table.where, step), (key,)) for step in node]
        elif isinstance(node, tuple) and isinstance(key, int) and key < len(node):
            node = node[key]
        else:
            present = list(node) if isinstance(node, Mapping) else []
            matches = [each for each in (key, str(key), f"_index_{key}") if each in present]
            if not matches:
                found = f"It has {', '.join(map(str, present[:12]))}." if present else "It has none there."
                raise InputError(f"{table.where} has no key {_label(path[: depth + 1])}. {found}")
            node = node[matches[0]]
    return node


def _column(table: Table, path: Path) -> Any:
    node = _node(table, path)
    if isinstance(node, Mapping):
        raise InputError(
            f"{table.where}: {_label(path)} has the parts {', '.join(map(str, node))}, and its space "
            f"has none."
        )
    try:
        column = node if isinstance(getattr(node, "dtype", None), np.dtype) else np.asarray(node)
    except ValueError:
        raise InputError(f"{table.where}: the rows of {_label(path)} differ in shape.") from None
    if column.dtype.kind not in "biuf" or not column.shape:
        raise InputError(
            f"{table.where}: {_label(path)} must be rows of numbers, and is {column.dtype} {column.shape}."
        )
    return column


def _widest_spaces(table: Table) -> Spaces:
    """Whole numbers are choices: all of an action's, and an observation's where each row has just one."""

    def leaf(path: Path) -> Leaf:
        column, is_action = _column(table, path), path == ("actions",)
        shape, is_whole = tuple(column.shape[1:]), column.dtype.kind != "f"
        if is_image(shape, column.dtype) and not is_action:
            return Leaf(path[1:], "image", shape, "uint8")
        if is_whole and (is_action or not shape):
            return Leaf(path[1:], "choice", () if shape == (1,) else shape, "int64")
        return Leaf(path[1:], "real", shape or (1,), "float32")

    def paths(path: Path) -> Iterator[Path]:
        node = _node(table, path)
        node = node[0] if isinstance(node, list) and node and isinstance(node[0], Mapping) else node
        if len(path) > MAX_DEPTH:
            raise InputError(f"{table.where}: observations is nested more than {MAX_DEPTH} deep.")
        if not isinstance(node, Mapping | tuple):
            yield path
        elif isinstance(node, tuple) or all(str(index) in node for index in range(len(node))):
            for index in range(len(node)):
                yield from paths((*path, index))
        else:
            for key in sorted(node):
                yield from paths((*path, key))

    return Spaces(tuple(map(leaf, paths(("observations",)))), leaf(("actions",)))


def _narrowed(leaf: Leaf, blocks: list[Array], is_action: bool) -> Leaf:
    """Choices start at 0 unless the data goes below that."""
    if leaf.kind != "choice" and not is_action:
        return leaf
    low = np.min([block.min(0) for block in blocks], 0).ravel()
    high = np.max([block.max(0) for block in blocks], 0).ravel()
    if leaf.kind == "choice":
        low = np.minimum(low, 0)
        if (high - low >= MAX_OPTIONS).any():
            raise InputError(
                f"Whole numbers up to {high.max():,} are too many choices. Store them as floats, or "
                f"give --env."
            )
    return dataclasses.replace(leaf, low=tuple(low.tolist()), high=tuple(high.tolist()))
