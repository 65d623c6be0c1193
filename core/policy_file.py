"""The one file that stores a policy: safetensors, with all that is no array as JSON in its metadata."""

import dataclasses
import json
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from safetensors import safe_open

from callboard.core.errors import InputError
from callboard.core.names import name_of
from callboard.core.networks import PolicyNetwork
from callboard.core.policy import Policy
from callboard.core.spaces import Spaces
from callboard.core.specs import PolicySpec

FORMAT_VERSION = 1
MAX_HEADER_BYTES = 16 * 2**20
WITHHELD = "withheld "
RECIPE = {"env", "env_kwargs", "wrappers", "frame_stack"}


def withheld(env_kwargs: str) -> str:
    """Arguments may hold passwords, and a policy file gets passed on. So it keeps only their checksum."""
    is_plain = env_kwargs == "{}" or env_kwargs.startswith(WITHHELD)
    return env_kwargs if is_plain else f"{WITHHELD}{zlib.crc32(env_kwargs.encode()) % 2**16:04x}"


def to_bytes(policy: Policy) -> bytes:
    recipe = {key: withheld(value) if key == "env_kwargs" else value for key, value in policy.recipe.items()}
    encoder = None if policy.spec.encoder is None else name_of(policy.spec.encoder)
    spec = dataclasses.asdict(dataclasses.replace(policy.spec, encoder=encoder))
    del spec["mixed"]
    header = {"format": FORMAT_VERSION, "recipe": recipe, "native": policy.native, "spec": spec}
    # safetensors writes an array's memory as it lies, whatever its strides.
    arrays = {name: np.asarray(array, order="C") for name, array in policy.arrays.items()}
    return safetensors.numpy.save(arrays, {"callboard": json.dumps(header)})


def read(path: Path, encoder: Any = None) -> Policy:
    """Memory is taken only for arrays that are really in the file, whatever its header claims."""
    try:
        with path.open("rb") as raw:
            if int.from_bytes(raw.read(8), "little") > MAX_HEADER_BYTES:
                raise ValueError("its header is over 16 MiB")
        with safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()["callboard"])
            if header["format"] > FORMAT_VERSION:
                raise InputError(
                    f"{path} has format {header['format']}, newer than {FORMAT_VERSION}. Upgrade Callboard."
                )
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
            spec = _spec(path, header["spec"], encoder, shapes)
            arrays = {name: file.get_tensor(name) for name in shapes}
        if not all(np.isfinite(array).all() for name, array in arrays.items() if ".encoder." not in name):
            raise ValueError("its weights are not finite")
        recipe = {key: value for key, value in header["recipe"].items() if key in RECIPE}
        return Policy(spec, arrays, recipe, bool(header["native"]))
    except InputError:
        raise
    except Exception as error:  # A header can be wrong in any way.
        cause = str(error).partition("\n")[0][:200]
        raise InputError(f"{path} is damaged, or is no Callboard policy ({cause}).") from error


def _spec(path: Path, fields: dict[str, Any], encoder: Any, shapes: dict[str, tuple[int, ...]]) -> PolicySpec:
    if (fields["encoder"] is None) != (encoder is None):
        if encoder is not None:
            raise InputError(f"{path} was trained without an encoder of your own. Give none.")
        raise InputError(
            f"{path} was trained with the encoder {str(fields['encoder'])[:200]!r}, and a file never "
            "runs code. Name it again, with --encoder or encoder=."
        )
    spaces, hidden = Spaces.from_json(fields["spaces"]), tuple(fields["hidden"])
    spec = dataclasses.replace(PolicySpec(**fields), spaces=spaces, hidden=hidden, encoder=encoder)
    columns = max(shape[1] for shape in shapes.values() if len(shape) == 2 and shape[0])
    layers = [shapes.get(f"trunk.layers.{2 * index}.bias") for index in range(min(len(hidden), len(shapes)))]
    if layers != [(width,) for width in hidden] or not 0 <= spec.noise <= columns:
        raise ValueError("its layers are not the ones that it describes")
    with torch.device("cpu" if encoder else "meta"):  # The user's encoder may need real tensors.
        wanted = {name: tuple(tensor.shape) for name, tensor in PolicyNetwork(spec).state_dict().items()}
    for name in sorted(wanted.keys() | shapes.keys()):
        if wanted.get(name) != shapes.get(name):
            fault = f"{name[:200]} has shape {shapes.get(name)}, and the network needs {wanted.get(name)}"
            raise InputError(f"The encoder does not fit {path}: {fault}.") if encoder else ValueError(fault)
    return spec
