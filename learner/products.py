"""Send each matrix product of a compiled step to the fastest CPU kernel, by its shape and the processor.

Torch's own product is MKL's, which has the smaller overhead, but leaves the AVX-512 of AMD processors unused.
oneDNN's does use it. A product with one tiny side is fastest as plain loops, fused with what is around it.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch import Tensor

LARGE = 2_000_000  # Multiplications at which oneDNN has won back its overhead.
THIN, TINY = 32, 8


def has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def decompositions(precision: torch.dtype) -> dict[Any, Callable[..., Any]]:
    """For the tracer. Large products round their factors and their result to `precision`."""
    if not torch.backends.mkldnn.is_available():
        return {}
    product = functools.partial(_product, precision)
    return {
        torch.ops.aten.mm.default: product,
        torch.ops.aten.addmm.default: lambda bias, left, right, **scales: (
            NotImplemented if scales or bias.shape != right.shape[1:] else product(left, right, bias)
        ),
    }


def _product(precision: torch.dtype, left: Tensor, right: Tensor, bias: Tensor | None = None) -> Any:
    """NotImplemented leaves it as it is."""
    (rows, inner), columns = left.shape, right.shape[1]
    is_large = min(rows, inner, columns) >= THIN and rows * inner * columns >= LARGE
    if is_large and left.dtype == torch.float32 and has_avx512():
        factors = left.to(precision), right.t().to(precision)
        result = torch.ops.mkldnn._linear_pointwise(*factors, None, "none", [], "").float()
    elif inner <= TINY:
        from torch._inductor.inductor_prims import force_stride_order

        right = force_stride_order(right.contiguous(), (columns, 1))  # Or each use would gather it anew.
        result = functools.reduce(operator.add, (left[:, k, None] * right[k] for k in range(inner)))
    elif columns <= TINY and left.is_contiguous():
        result = (left[:, None] * right.t()).sum(2)
    elif bias is None and columns < THIN <= rows and not left.is_contiguous():
        return (right.t() @ left.t()).t()  # A first layer's gradient, which MKL does far faster transposed.
    else:
        return NotImplemented
    return result if bias is None else result + bias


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

    def is_kept(
        box: Any, users: int, *more: Any, usual: Any = ir.StorageBox.should_realize_on_reuse, **options: Any
    ) -> bool:
        """Inductor would work out a scalar, such as Adam's step size, anew for each number that it scales."""
        is_scalar = isinstance(box.data, ir.Pointwise) and box.get_numel() == 1
        return (is_scalar and users > 1) or usual(box, users, *more, **options)

    with (
        mock.patch.dict(lowering.lowerings, rules),
        mock.patch.object(ir.StorageBox, "should_realize_on_reuse", is_kept),
    ):
        yield
