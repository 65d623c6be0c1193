"""Compile a function of tensors whole: forward, backward and optimiser in one program.

On a CPU the program is a shared library made by AOTInductor. Calling it costs no Python, and a later run
loads it from the cache without importing the compiler, which alone takes seconds.
"""

import contextlib
import hashlib
import logging
import os
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from callboard.core import machine
from callboard.learner import products

Program = Callable[[list[Tensor]], list[Tensor]]  # It may end by writing over its inputs.

OPTIONS: dict[str, Any] = {
    "cpp.min_chunk_size": 16_384,  # Of a loop, for each thread.
    "cpp.vec_isa_ok": True,  # Or it would first build a trial program for each instruction set.
    "compile_threads": 1,  # No pool of helper processes.
    "aot_inductor.precompile_headers": False,  # They cost more than one compilation gains.
    "pattern_matcher": False,  # Its fusions of oneDNN's product take constant weights alone.
}
GPU_OPTIONS: dict[str, Any] = {"deterministic": True}
# Round figures for a small network on one core. A timer here would make the weights depend on luck.
COMPILE_SECONDS = 15
SAVED_PER_UPDATE, SAVED_PER_ROW, SAVED_PER_PRODUCT = 1e-3, 1e-6, 1e-10


class CannotCompile(Exception):
    """The message completes "Training uncompiled, because ..."."""


def pays(updates: int, rows: int, parameters: int) -> bool:
    """Whether `updates` updates on batches of `rows` win back a compilation with cold caches."""
    saved = SAVED_PER_UPDATE + rows * (SAVED_PER_ROW + SAVED_PER_PRODUCT * parameters)
    return updates * saved > COMPILE_SECONDS


def build(function: Program, inputs: list[Tensor], precision: torch.dtype, threads: int = 1) -> Program:
    """`function`, for tensors with the shapes of `inputs`. `precision` and `threads` are for a CPU."""
    # The tracer would take two inputs that are the same tensor for one.
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    try:
        with warnings.catch_warnings(action="ignore"):
            if inputs[0].is_cuda:
                return for_gpu(function, inputs)
            return for_cpu(function, inputs, precision, threads)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # The step has already run eagerly, so the fault is not in it.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        if "InvalidCxxCompiler" in cause:
            raise CannotCompile(
                "there is no C++ compiler. Install g++ for several times the speed."
            ) from error
        raise CannotCompile(f"the compiler failed ({cause}).") from error


def for_gpu(function: Program, inputs: list[Tensor]) -> Program:
    import torch._inductor

    compiled: Any = torch._inductor.compile(_traced(function, inputs, {}), list(inputs), GPU_OPTIONS)
    return lambda tensors: list(compiled(*tensors))


def for_cpu(function: Program, inputs: list[Tensor], precision: torch.dtype, threads: int) -> Program:
    rules = [Path(file).read_bytes() for file in (__file__, products.__file__)]
    with _Transcript(inputs, rules, precision, threads, machine.processor(), torch.__version__) as transcript:
        transcript.note(function(inputs))
    library = _cache() / f"{transcript.digest.hexdigest()}.so"
    if not library.exists():
        logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # It would miss a GPU.
        from torch._inductor import aot_compile
        from torch._inductor.cpp_builder import get_cpp_compiler

        get_cpp_compiler()
        graph = _traced(function, inputs, products.decompositions(precision))
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch, products.lowered():
            options = OPTIONS | {"cpp.threads": threads, "aot_inductor.output_path": f"{scratch}/step.so"}
            try:
                made = aot_compile(graph, tuple(inputs), options=options)
            except KeyboardInterrupt:
                _end_compilers(scratch)
                raise
            Path(str(made)).replace(library)  # Atomic, so runs that share the cache never see half a file.
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return runner.run


def _cache() -> Path:
    """What lies here is run, so it is the user's own folder, and never one in /tmp that anyone could make."""
    root = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    (folder := Path(root, "callboard").expanduser()).mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder


class _Transcript(TorchDispatchMode):
    """A digest of the operations that run, what flows between them, and the content of each constant."""

    def __init__(self, inputs: list[Tensor], *context: object) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.digest = hashlib.sha256(repr((context, [(each.dtype, each.shape) for each in inputs])).encode())
        self.tensors = list(inputs)  # They are kept, so that no id is used twice.
        self.numbers = {id(tensor): number for number, tensor in enumerate(inputs)}

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping it would import it.

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.note((str(operation), args, kwargs))
        results = operation(*args, **kwargs or {})
        for result in pytree.tree_leaves(results):
            self.numbers[id(result)] = len(self.tensors)
            self.tensors.append(result)
        return results

    def note(self, values: Any) -> None:
        def name(tensor: Tensor) -> object:
            if id(tensor) in self.numbers:
                return ("tensor", self.numbers[id(tensor)])
            with torch._C._DisableTorchDispatch():
                self.digest.update(tensor.detach().flatten().contiguous().view(torch.uint8).numpy().data)
            return (tensor.dtype, tensor.shape)

        self.digest.update(repr(pytree.tree_map_only(Tensor, name, values)).encode())


def _traced(function: Program, inputs: list[Tensor], decompositions: Any) -> torch.fx.GraphModule:
    """Equal expressions are computed once, such as a discriminator's pass that two losses share."""
    from torch._functorch.compile_utils import fx_graph_cse
    from torch.fx.experimental.proxy_tensor import make_fx

    trace = make_fx(lambda *each: function(list(each)), decompositions, "fake", _allow_non_fake_inputs=True)
    graph: torch.fx.GraphModule = trace(*inputs)
    calls = [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if any(node.target._schema.is_mutable and node.all_input_nodes[0].op != "placeholder" for node in calls):
        return graph  # Equal expressions may then differ.
    for node in calls:
        if node.target is torch.ops.aten.detach.default:  # It does nothing, once the gradients are traced.
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    return torch.fx.GraphModule(graph, fx_graph_cse(graph.graph))


def _end_compilers(scratch: str) -> None:
    """An interrupted g++ leaves its own child running, on a file in our scratch folder."""
    for process in psutil.process_iter(["cmdline"]):
        if any(argument.startswith(scratch) for argument in process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.Error):
                process.kill()
