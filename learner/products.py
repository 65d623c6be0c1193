"""Send each matrix product of a compiled step to the faster CPU kernel, judged by its shape alone.

Torch's own product is MKL's, which runs at half of oneDNN's speed on AMD processors and has the smaller
overhead everywhere.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

LARGE = 2_000_000  # Multiplications at which oneDNN has won back its overhead.
THIN = 32


def decompositions() -> dict[Any, Callable[..., Any]]:
    """For the tracer. NotImplemented leaves a product as it is."""
    if not torch.backends.mkldnn.is_available():
        return {}
    return {
        torch.ops.aten.mm.default: _product,
        torch.ops.aten.addmm.default: lambda bias, left, right, **scales: (
            NotImplemented if scales or bias.shape != right.shape[1:] else _product(left, right, bias)
        ),
    }


def _product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    (rows, inner), columns = left.shape, right.shape[1]
    if left.dtype == torch.float32 and min(rows, inner, columns) >= THIN and rows * inner * columns >= LARGE:
        return torch.ops.mkldnn._linear_pointwise(left, right.t(), bias, "none", [], "")
    if bias is None and columns < THIN <= rows and not left.is_contiguous():
        return (right.t() @ left.t()).t()  # A first layer's gradient, which MKL does far faster transposed.
    return NotImplemented


@contextlib.contextmanager
def lowered() -> Iterator[None]:
    """Let Inductor call oneDNN's product. Its own rule for it takes constant weights alone."""
    from torch._inductor import ir, lowering, mkldnn_ir

    class AnyStrides(mkldnn_ir.LinearUnary):
        """oneDNN reads a transposed matrix as it lies, so the copy that Inductor would make is waste."""

        @classmethod
        def require_contiguous(cls, x: Any) -> Any:
            return x

    def rule(left: Any, *rest: Any) -> Any:
        kernel: Any = AnyStrides
        return ir.TensorBox.create(kernel.create(ir.ExternKernel.require_contiguous(left), *rest))

    rules = {torch.ops.mkldnn._linear_pointwise.default: rule} if torch.backends.mkldnn.is_available() else {}
    with mock.patch.dict(lowering.lowerings, rules):
        yield
