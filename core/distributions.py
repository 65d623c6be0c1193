"""Action distributions, as functions of a network's outputs `[..., width]`. Actions are `[..., D]`.

Sampling takes its noise as an argument, so that each lane draws a segment's worth from its own generator.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from callboard.core.spaces import Array

# Finite, so that an impossible option adds 0 · IMPOSSIBLE = 0 to the entropy and its gradient.
IMPOSSIBLE = -1e30
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(nn.Module):
    """D independent choices, padded to the largest number of options, K."""

    possible: Tensor

    def __init__(self, options: list[int]) -> None:
        super().__init__()
        self.noise_shape: tuple[int, ...] = (len(options), max(options))
        self.width = math.prod(self.noise_shape)
        self.padded = min(options) < max(options)
        possible = torch.from_numpy(np.arange(max(options)) < np.array(options)[:, None])
        self.register_buffer("possible", possible, persistent=False)

    def noise(self, generator: np.random.Generator, *leading: int) -> Array:
        return generator.gumbel(size=(*leading, *self.noise_shape))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (self._logits(outputs) + noise).argmax(-1)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        # A comparison, where a gather's gradient would be a scatter: slower, and unordered on a GPU.
        taken = actions[..., None] == torch.arange(self.noise_shape[1], device=actions.device)
        return (self._logits(outputs).log_softmax(-1) * taken).sum((-2, -1))

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = self._logits(outputs).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.view(*outputs.shape[:-1], *self.noise_shape)
        return torch.where(self.possible, logits, IMPOSSIBLE) if self.padded else logits


class Gaussian(nn.Module):
    """D independent normals, whose deviations are learned and do not depend on the observation."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.noise_shape: tuple[int, ...] = (dimensions,)
        self.width = dimensions
        self.log_std = nn.Parameter(torch.zeros(dimensions))

    def noise(self, generator: np.random.Generator, *leading: int) -> Array:
        return generator.standard_normal((*leading, *self.noise_shape))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(outputs, self.log_std.exp(), noise)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        standard = (actions - outputs) * (-self.log_std).exp()
        return -(0.5 * standard.square() + self.log_std + HALF_LOG_TWO_PI).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum().expand(outputs.shape[:-1])
