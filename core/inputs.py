"""From raw observations to what a network reads."""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from callboard.core.spaces import Leaf
from callboard.core.specs import PolicySpec

OBSERVATION_LIMIT = 10.0  # In standard deviations.


class Standardise(nn.Module):
    """A real leaf as a flat vector. The learner sets `mean` and `scale`, and they travel with the weights."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf, limit: float) -> None:
        super().__init__()
        self.shape, self.width, self.limit = leaf.shape, leaf.size, limit
        self.register_buffer("mean", torch.zeros(leaf.size))
        self.register_buffer("scale", torch.ones(leaf.size))

    def forward(self, values: Tensor) -> Tensor:
        return (
            (values.reshape(-1, self.width).float() - self.mean)
            .mul_(self.scale)
            .clamp_(-self.limit, self.limit)
        )


class OneHot(nn.Module):
    """A choice leaf as a flat vector, with one block for each component."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        *starts, self.width = itertools.accumulate(leaf.options, initial=0)
        self.shape = (self.width,)
        self.register_buffer(
            "offsets", torch.from_numpy(np.subtract(starts, leaf.low, dtype=np.int64)), persistent=False
        )

    def forward(self, values: Tensor) -> Tensor:
        places = values.reshape(-1, len(self.offsets)).long() + self.offsets
        return torch.zeros(places.shape[0], self.width, device=places.device).scatter_(1, places, 1.0)


class Pixels(nn.Module):
    """An image leaf as `[B, C, H, W]`, still in `uint8`.

    Of its last three axes, the shorter end holds the channels. A stack's frames become channels too.
    """

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.stored = (1, 1, *leaf.shape)[-4:]
        self.order = (0, 1, 2, 3) if self.stored[1] <= self.stored[3] else (0, 3, 1, 2)
        *channels, rows, columns = (self.stored[axis] for axis in self.order)
        self.shape = math.prod(channels), rows, columns

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *self.stored).permute(0, *(axis + 1 for axis in self.order)).flatten(1, 2)


class Inputs(nn.ModuleList):
    """From raw observations to network inputs, leaf by leaf. It has no parameters."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        self.normalise = spec.normalise
        for leaf in spec.spaces.features:
            if leaf.kind == "real":
                self.append(Standardise(leaf, OBSERVATION_LIMIT if spec.normalise else torch.inf))
            else:
                self.append(OneHot(leaf) if leaf.kind == "choice" else Pixels(leaf))

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """All leading axes of the observations become one. An action mask after them is passed on."""
        masks = [mask.flatten(0, -2) for mask in observations[len(self) :]]
        return [part.forward(values) for part, values in zip(self, observations, strict=False)] + masks
