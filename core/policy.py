"""A trained policy: raw observations in, the environment's own actions out."""

import dataclasses
import hashlib
import math
from typing import Any

import numpy as np
import torch

from callboard.core.errors import InputError
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import MASK_KEY, ActionMap, Array, flat_mask, mask_leaf
from callboard.core.specs import PolicySpec


class Policy:
    """`recipe` holds the settings of the environment that it was trained on, in its `native` form or not."""

    def __init__(
        self, spec: PolicySpec, arrays: dict[str, Array], recipe: dict[str, Any], native: bool
    ) -> None:
        self.spec, self.arrays = dataclasses.replace(spec, mixed=False), arrays
        self.recipe, self.native = recipe, native
        self.network = PolicyNetwork(self.spec).requires_grad_(False)
        self.network.load(arrays)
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
        return self.act_on_leaves(arrays, leading, rng)

    def act_on_leaves(
        self, arrays: list[Array], leading: tuple[int, ...], rng: np.random.Generator | None = None
    ) -> Any:
        """`arrays` are `[*leading, ...]` for each leaf, and have been checked."""
        noise = None
        if rng is not None:
            noise = torch.from_numpy(
                self.network.distribution.noise(rng, 1, np.zeros(math.prod(leading)))[0]
            ).float()
        with torch.inference_mode():
            actions, _ = self.network.act([torch.from_numpy(array) for array in arrays], noise)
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
            if not np.isfinite(array).all() if leaf.kind == "real" else leaf.unusable(array).any():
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
