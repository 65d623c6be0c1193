"""Compile a function of tensors whole: forward, backward and optimiser in one program.

On a CPU the program is a shared library made by AOTInductor. Calling it costs no Python, and a later run
loads it from the cache without starting the compiler's own machinery.
"""

import contextlib
import hashlib
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from callboard.core import machine
from callboard.learner import products

Program = Callable[[list[Tensor]], list[Tensor]]

OPTIONS: dict[str, Any] = {
    "cpp.threads": 1,
    "compile_threads": 1,  # No pool of helper processes.
    "aot_inductor.precompile_headers": False,  # They cost more than one compilation gains.
    "pattern_matcher": False,  # Its fusions of oneDNN's product take constant weights alone.
}
# Round figures for a small network on one core. A timer here would make the weights depend on luck.
COMPILE_SECONDS = 15
SAVED_PER_UPDATE, SAVED_PER_ROW, SAVED_PER_PRODUCT = 1e-3, 1e-6, 1e-10


class CannotCompile(Exception):
    """The message completes "Training uncompiled, because ..."."""


def pays(updates: int, rows: int, parameters: int) -> bool:
    """Whether `updates` updates on batches of `rows` win back a compilation with cold caches."""
    return (
        updates * (SAVED_PER_UPDATE + rows * (SAVED_PER_ROW + SAVED_PER_PRODUCT * parameters))
        > COMPILE_SECONDS
    )


def build(function: Program, inputs: list[Tensor], carried: int, precision: torch.dtype) -> Program:
    """`function`, for tensors with the shapes of `inputs`.

    Its first `carried` results are the next call's first inputs. They are written over those, which then
    stay in the processor's cache, so no two of them may share memory.
    """
    from torch._inductor.cpp_builder import get_cpp_compiler
    from torch._inductor.exc import InvalidCxxCompiler
    from torch.fx.experimental.proxy_tensor import make_fx

    # The tracer would take two inputs that are the same tensor for one.
    inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in inputs]
    on_gpu = inputs[0].is_cuda
    trace = make_fx(
        lambda *tensors: function(list(tensors)),
        decomposition_table={} if on_gpu else products.decompositions(precision),
        tracing_mode="fake",
        _allow_non_fake_inputs=True,
    )
    try:
        get_cpp_compiler()
        with warnings.catch_warnings(action="ignore"):
            graph = _in_place(_without_repeats(trace(*inputs)), carried)
            program = (_for_gpu if on_gpu else _for_cpu)(graph, inputs)
            return lambda tensors: tensors[:carried] + program(tensors[:])  # The runner empties its list.
    except InvalidCxxCompiler as error:
        raise CannotCompile("there is no C++ compiler. Install g++ for several times the speed.") from error
    except Exception as error:  # The step has already run eagerly, so the fault is not in it.
        cause = f"{type(error).__name__}: {error}".partition("\n")[0]
        raise CannotCompile(f"the compiler failed ({cause}).") from error


def _without_repeats(graph: torch.fx.GraphModule) -> torch.fx.GraphModule:
    """Compute equal expressions once, such as a discriminator's pass over the same actions for two losses."""
    from torch._functorch.compile_utils import fx_graph_cse

    calls = [node for node in graph.graph.nodes if isinstance(node.target, torch._ops.OpOverload)]
    if any(node.target._schema.is_mutable for node in calls):  # Equal expressions may then differ.
        return graph
    for node in calls:
        if (
            node.target is torch.ops.aten.detach.default
        ):  # The gradients have been traced, so it does nothing.
            node.replace_all_uses_with(node.args[0])
            graph.graph.erase_node(node)
    return torch.fx.GraphModule(graph, fx_graph_cse(graph.graph))


def _in_place(graph: torch.fx.GraphModule, carried: int) -> torch.fx.GraphModule:
    olds, output = graph.graph.find_nodes(op="placeholder")[:carried], graph.graph.output_node()
    results: Any = output.args[0]
    with graph.graph.inserting_before(output):  # A result may be an input, which is about to change.
        results = [graph.graph.call_function(torch.ops.aten.clone.default, (each,)) for each in results]
        for old, new in zip(olds, results, strict=False):
            graph.graph.call_function(torch.ops.aten.copy_.default, (old, new))
    output.args = (results[carried:],)
    return torch.fx.GraphModule(graph, graph.graph)


def _for_gpu(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Program:
    compiled = torch.compile(graph, fullgraph=True, dynamic=False, options={"deterministic": True})
    compiled(*inputs)  # This call is the one that compiles.
    return lambda tensors: list(compiled(*tensors))


def _for_cpu(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> Program:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    library = Path(cache_dir(), "callboard", f"{_key(graph, inputs)}.so")
    if not library.exists():
        library.parent.mkdir(mode=0o700, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=library.parent) as scratch:
            options = OPTIONS | {"aot_inductor.output_path": f"{scratch}/step.so"}
            try:
                with products.lowered():
                    made = torch._inductor.aot_compile(graph, tuple(inputs), options=options)
            except KeyboardInterrupt:
                _end_compilers(scratch)
                raise
            Path(str(made)).replace(library)  # Atomic, so runs that share the cache never see half a file.
    runner = torch._C._aoti.AOTIModelContainerRunnerCpu(str(library), 1)
    return runner.run


def _key(graph: torch.fx.GraphModule, inputs: list[Tensor]) -> str:
    """A digest of all that the library's code depends on."""
    constants = [getattr(graph, str(node.target)) for node in graph.graph.find_nodes(op="get_attr")]
    layouts = [(tensor.dtype, tensor.shape) for tensor in inputs + constants]
    rules = Path(products.__file__).read_bytes()
    digest = hashlib.sha256(
        repr((graph.code, layouts, OPTIONS, rules, machine.processor(), torch.__version__)).encode()
    )
    for constant in constants:
        digest.update(constant.detach().numpy().tobytes())
    return digest.hexdigest()


def _end_compilers(scratch: str) -> None:
    """An interrupted g++ leaves its own child running, on a file in our scratch folder."""
    for process in psutil.process_iter(["cmdline"]):
        if any(argument.startswith(scratch) for argument in process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.Error):
                process.kill()
