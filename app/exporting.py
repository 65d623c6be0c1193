"""Export a policy to ONNX, with its preprocessing and action mapping, and check the file before it stands."""

import contextlib
import io
import logging
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from callboard.core import names
from callboard.core.errors import InputError, RunError
from callboard.core.policy import Policy
from callboard.core.spaces import MASK_KEY, ActionMap, Array, Leaf
from callboard.loading import load
from callboard.runtime.run_folder import PathLike, replacing

TOLERANCE = 1e-4  # As a share of a real action's half-range, where that is above 1.
BATCH_SIZES = 1, 37


class Greedy(nn.Module):
    """`Policy.act` without its checks."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.network, self.to_environment = policy.network, ActionMap(policy.spec.spaces.action)
        self.dtype = getattr(torch, policy.spec.spaces.action.dtype)

    def forward(self, observations: list[Tensor]) -> Any:
        actions = self.network.act(observations)[0].double()
        return self.to_environment.values(actions, torch).to(self.dtype).reshape(self.to_environment.shape)


def export(policy: Policy | PathLike, onnx: PathLike, *, encoder: Any = None) -> list[str]:
    """Write the greedy policy as one ONNX file. Gives the names of its inputs. Its output is `action`."""
    with names.needing("onnx", "Export"):
        import onnxruntime
        import onnxscript  # noqa: F401

    file = Path(onnx).expanduser()
    if file.suffix.lower() != ".onnx":
        raise InputError(f"The exported file's name must end in .onnx; got {file}.")
    policy = policy if isinstance(policy, Policy) else load(policy, encoder)
    spaces, generator = policy.spec.spaces, np.random.default_rng(0)
    inputs = [
        MASK_KEY if leaf.kind == "mask" else ".".join(map(str, ("observation", *leaf.path)))
        for leaf in spaces.observation
    ]
    with replacing(file) as partial:
        _write(policy, partial, inputs)
        session = onnxruntime.InferenceSession(partial, providers=["CPUExecutionProvider"])
        for size in BATCH_SIZES:
            arrays = [
                _plausible(policy, index, leaf, size, generator)
                for index, leaf in enumerate(spaces.observation)
            ]
            [theirs] = session.run(None, dict(zip(inputs, arrays, strict=True)))
            ours = policy.act_on_leaves(arrays, (size,))
            gap = (
                np.abs(theirs.astype(float) - ours).reshape(size, -1)
                if theirs.shape == ours.shape
                else np.inf
            )
            if not np.all(gap <= TOLERANCE * np.maximum(ActionMap(spaces.action).scale, 1)):
                raise RunError(
                    f"The exported policy differs by {np.max(gap):g} at batch size {size}. It was not kept."
                )
    return inputs


def _write(policy: Policy, file: Path, inputs: list[str]) -> None:
    examples = [torch.from_numpy(array) for array in policy.spec.spaces.blank_observations(3)]
    batch = torch.export.Dim("batch")
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # It would list torchvision's missing operators.
    try:
        with warnings.catch_warnings(action="ignore"), contextlib.redirect_stderr(io.StringIO()):
            program = torch.onnx.export(
                Greedy(policy).eval(),
                (examples,),
                input_names=inputs,
                output_names=["action"],
                dynamic_shapes=([{0: batch} for _ in examples],),
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = str(error.__cause__ or error).strip().partition("\n")[0]
        raise RunError(f"ONNX can't express this policy: {cause}") from error
    assert program
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # They hold stack traces, with this machine's paths.
    program.save(file, external_data=False)


def _plausible(policy: Policy, index: int, leaf: Leaf, size: int, generator: np.random.Generator) -> Array:
    """Random values of the kind that the policy has seen."""
    shape = (size, leaf.size)
    values: Array
    if leaf.kind == "real":
        mean, scale = (policy.arrays[f"inputs.{index}.{name}"] for name in ("mean", "scale"))
        values = mean + generator.standard_normal(shape) / scale
        values = values if np.dtype(leaf.dtype).kind == "f" else np.abs(values)
    elif leaf.kind == "mask":
        values = generator.random(shape) < 0.5
        values[:, np.cumsum(leaf.options) - 1] = True
    else:
        values = generator.integers(np.array(leaf.low or 0), np.array(leaf.high or 255), shape, endpoint=True)
    return values.astype(leaf.dtype).reshape(size, *leaf.shape)
