"""A trained policy, and the one file that stores it."""

import dataclasses
import hashlib
import json
import math
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.numpy
import torch
from safetensors import SafetensorError, safe_open

from callboard.core.errors import InputError
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import MASK_KEY, ActionMap, Array, Spaces, flat_mask, mask_leaf
from callboard.core.specs import PolicySpec

FORMAT_VERSION = 1


class Policy:
    """Raw observations in, the environment's own actions out. `env` and `native` say where it was trained."""

    def __init__(self, spec: PolicySpec, arrays: dict[str, Array], env: str, native: bool) -> None:
        self.spec, self.arrays, self.env, self.native = spec, arrays, env, native
        self._network = PolicyNetwork(spec).requires_grad_(False)
        self._network.load(arrays)
        self._to_environment = ActionMap(spec.spaces.action)

    def act(self, observation: Any, mask: Any = None, *, rng: np.random.Generator | None = None) -> Any:
        """The best action, or with `rng` a sampled one. A batch of observations gives a batch.

        `mask` flags the valid actions. One that is part of the observation applies by itself.
        """
        arrays, leading = self._leaves(observation)
        if mask is None and self.spec.spaces.mask == "observation":
            mask = observation[MASK_KEY]
        if mask is not None:
            arrays.append(self._mask(mask, leading))
        distribution = self._network.distribution
        with torch.inference_mode():
            outputs = self._network(self._network.inputs([torch.from_numpy(array) for array in arrays]))
            if rng is None:
                actions = distribution.mode(outputs)
            else:
                noise = torch.from_numpy(distribution.noise(rng, 1, np.zeros(len(outputs)))[0]).float()
                actions = distribution.sample(outputs, noise)
        mapped = self._to_environment(actions.numpy()).reshape((*leading, *self.spec.spaces.action.shape))
        return mapped[()] if self._to_environment.is_choice else mapped

    def _leaves(self, observation: Any) -> tuple[list[Array], tuple[int, ...]]:
        """An array for each leaf of the observation space, and the batch axes that they share."""
        arrays: list[Array] = []
        for leaf in self.spec.spaces.features:
            try:
                array = np.array(leaf.pick(observation), leaf.dtype)
            except (LookupError, TypeError, ValueError, OverflowError) as error:
                raise InputError(f"{leaf.label} is missing, or no array of {leaf.dtype}: {error}") from error
            if not arrays:
                leading = array.shape[: max(array.ndim - len(leaf.shape), 0)]
            if array.shape != (*leading, *leaf.shape):
                raise InputError(f"{leaf.label} has shape {array.shape}; the policy takes {leaf.shape}.")
            if leaf.unusable(array).any():
                raise InputError(f"{leaf.label} is not finite, or lies outside its space: {array}")
            arrays.append(array)
        return arrays, leading

    def _mask(self, mask: Any, leading: tuple[int, ...]) -> Array:
        """`[B, options]`. Gymnasium's tuple of arrays, one for each component, may have batch axes."""
        if self.spec.spaces.action.kind != "choice":
            raise InputError("A mask needs discrete actions, and this policy's are continuous.")
        leaf, rows = mask_leaf(self.spec.spaces.action), math.prod(leading)
        try:
            if leading and isinstance(mask, tuple) and np.ndim(mask[0]) > len(leading):
                mask = np.concatenate(mask, axis=-1)
            flags = flat_mask(mask).reshape(rows, leaf.size)
        except ValueError as error:
            raise InputError(f"The mask must have {leaf.size} flags for each observation: {error}") from error
        if leaf.unusable(flags).any():
            raise InputError("The mask leaves no valid action.")
        return flags

    @property
    def sha256(self) -> str:
        """A digest of every weight and normaliser statistic."""
        digest = hashlib.sha256()
        for name, array in sorted(self.arrays.items()):
            digest.update(f"{name} {array.dtype} {array.shape}".encode() + array.tobytes())
        return digest.hexdigest()

    def to_bytes(self) -> bytes:
        header = {"format": FORMAT_VERSION, "env": self.env, "native": self.native}
        metadata = {"callboard": json.dumps(header | dataclasses.asdict(self.spec))}
        # safetensors writes an array's memory as it lies, whatever its strides.
        arrays = {name: np.ascontiguousarray(array) for name, array in self.arrays.items()}
        return safetensors.numpy.save(arrays, metadata)

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            with safe_open(path, "numpy") as file:
                header = json.loads(file.metadata()["callboard"])
                if header["format"] <= FORMAT_VERSION:
                    spaces, hidden = Spaces.from_json(header["spaces"]), tuple(header["hidden"])
                    spec = PolicySpec(
                        spaces, hidden, header["activation"], header["normalise"], header["head"]
                    )
                    arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
                    return cls(spec, arrays, str(header["env"]), header["native"])
        except (OSError, SafetensorError, LookupError, TypeError, ValueError, RuntimeError) as error:
            cause = str(error).partition("\n")[0]
            raise InputError(f"{path} is damaged, or is no Callboard policy ({cause}).") from error
        raise InputError(
            f"{path} has format {header['format']}, which is newer than {FORMAT_VERSION}. Upgrade Callboard."
        )
