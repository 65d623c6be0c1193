"""All that only a GPU can run."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from callboard.core.spaces import Array

ALIGNMENT = 16  # Bytes. Compiled kernels assume it of their inputs.


@contextlib.contextmanager
def repeatable(precision: str) -> Iterator[None]:
    """Kernels that add in a fixed order, chosen by no timer. Torch warns of any that has no such form."""
    mode, is_mixed = torch.get_deterministic_debug_mode(), precision == "mixed"
    flags = (
        (torch.backends.cuda.matmul, "allow_tf32"),
        (torch.utils.deterministic, "fill_uninitialized_memory"),
    )
    with contextlib.ExitStack() as stack:
        stack.callback(torch.set_deterministic_debug_mode, mode)
        torch.set_deterministic_debug_mode(max(mode, 1))
        for (home, name), value in zip(flags, (is_mixed, False), strict=True):  # Filling would cost kernels.
            stack.callback(setattr, home, name, getattr(home, name))
            setattr(home, name, value)
        with torch.backends.cudnn.flags(True, benchmark=False, deterministic=True, allow_tf32=is_mixed):
            yield


def has_room(size: int) -> bool:
    """For data that stays. Half of the free memory is left to the updates."""
    return size <= torch.cuda.mem_get_info()[0] / 2


def upload(array: Array) -> Tensor:
    """From pinned memory, a copy is queued without waiting for the work before it."""
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), pin_memory=True)
    pinned.numpy()[...] = array
    return pinned.to("cuda", non_blocking=True)


class Sideline:
    """A stream for large copies, which then travel while the default stream computes."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    def upload(self, arrays: list[Array]) -> list[Tensor]:
        with torch.cuda.stream(self.stream):
            tensors = [upload(array) for array in arrays]
        self.stream.synchronize()
        for tensor in tensors:  # Or its memory could be given out again while it is still being read.
            tensor.record_stream(torch.cuda.default_stream())
        return tensors


class Graph:
    """An update, captured once. A batch is one block of bytes, so an update is one copy and one launch."""

    def __init__(
        self, update: Callable[[list[Tensor]], list[Tensor]], own: list[Tensor], batch: list[Tensor]
    ):
        """`update` reads and writes `own`, wherever it lies now, and takes a `batch` after it."""
        self.update, self.example = update, batch  # The graph points into the constants that `update` holds.
        sizes = (-(-leaf.nbytes // ALIGNMENT) * ALIGNMENT for leaf in batch)
        *self.starts, size = itertools.accumulate(sizes, initial=0)
        self.block = batch[0].new_zeros(size, dtype=torch.uint8)
        leaves = [
            leaf[0].copy_(each) for leaf, each in zip(self._leaves(self.block[None]), batch, strict=True)
        ]
        self.graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):  # A first call loads kernels and tunes them, which can't be captured.
            update([*(tensor.clone() for tensor in own), *leaves])
        with torch.cuda.graph(self.graph, stream=stream, capture_error_mode="thread_local"):
            self.outputs = update([*own, *leaves])

    def __call__(self, batches: list[Tensor]) -> list[Tensor]:
        """One update for each of `batches`, `[U, B, ...]`, and their outputs, `[U, B, ...]`."""
        blocks = self.block.new_empty(len(batches[0]), len(self.block))
        for place, leaf in zip(self._leaves(blocks), batches, strict=True):
            place.copy_(leaf)
        kept = [output.new_empty(len(blocks), *output.shape) for output in self.outputs]
        for block, *places in zip(blocks, *kept, strict=True):
            self.block.copy_(block)
            self.graph.replay()
            for place, output in zip(places, self.outputs, strict=True):
                place.copy_(output)
        return kept

    def _leaves(self, blocks: Tensor) -> list[Tensor]:
        return [
            blocks[:, start : start + leaf.nbytes].view(leaf.dtype).view(len(blocks), *leaf.shape)
            for start, leaf in zip(self.starts, self.example, strict=True)
        ]
