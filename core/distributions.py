"""Action distributions, as functions of a network's outputs `[..., width]`. Actions are `[..., D]`.

Sampling takes its noise as an argument, so that each lane draws a segment's worth from its own generator.
Noise is `[steps, len(ranks), ...]`. An environment's rank is its place among the run's, from 0 to 1.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from callboard.core.spaces import Array

# Finite, so that an impossible option adds 0 · IMPOSSIBLE = 0 to the entropy and its gradient.
IMPOSSIBLE = -1e30
OVERWHELMING = 1e20  # Far above any Q-value, and far from making an impossible option possible.
HALF_LOG_TWO_PI = 0.5 * math.log(2 * math.pi)


class Categorical(nn.Module):
    """D independent choices, padded to the largest number of options, K."""

    possible: Tensor
    places: Tensor

    def __init__(self, options: list[int]) -> None:
        super().__init__()
        self.noise_shape: tuple[int, ...] = (len(options), max(options))
        self.width = math.prod(self.noise_shape)
        self.padded = min(options) < max(options)
        possible = torch.from_numpy(np.arange(max(options)) < np.array(options)[:, None])
        self.register_buffer("possible", possible, persistent=False)
        self.register_buffer("places", possible.flatten().cumsum(0) - 1, persistent=False)

    def masked(self, outputs: Tensor, mask: Tensor) -> Tensor:
        """`outputs` with the options ruled out that `mask`, which has no padding, does not allow."""
        return torch.where(mask[..., self.places] if self.padded else mask, outputs, IMPOSSIBLE)

    def noise(self, generator: np.random.Generator, steps: int, ranks: Array) -> Array:
        return generator.gumbel(size=(steps, len(ranks), *self.noise_shape))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return (self._logits(outputs) + noise).argmax(-1)

    def relaxed(self, outputs: Tensor, noise: Tensor) -> Tensor:
        """A sample as `[..., width]`, one-hot, with the gradient of its softmax (Jang et al., 2017)."""
        soft = (self._logits(outputs) + noise).softmax(-1)
        return (self.one_hot(self.sample(outputs, noise)) + (soft - soft.detach())).flatten(-2)

    def mode(self, outputs: Tensor) -> Tensor:
        return self._logits(outputs).argmax(-1)

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return (self._logits(outputs).log_softmax(-1) * self.one_hot(actions)).sum((-2, -1))

    def one_hot(self, actions: Tensor) -> Tensor:
        """`[..., D, K]`. A product with it picks options. A gather's gradient is unordered on a GPU."""
        return actions[..., None] == torch.arange(self.noise_shape[1], device=actions.device)

    def entropy(self, outputs: Tensor) -> Tensor:
        log_probs = self._logits(outputs).log_softmax(-1)
        return -(log_probs.exp() * log_probs).sum((-2, -1))

    def _logits(self, outputs: Tensor) -> Tensor:
        logits = outputs.view(*outputs.shape[:-1], *self.noise_shape)
        return torch.where(self.possible, logits, IMPOSSIBLE) if self.padded else logits


class EpsilonGreedy(Categorical):
    """The outputs are Q-values. An action's value is the mean of those of its D choices.

    The environment of rank r explores with probability ε^(1 + ladder · r) (Horgan et al., 2018).
    """

    epsilon: Tensor
    ladder: Tensor

    def __init__(self, options: list[int]) -> None:
        super().__init__(options)
        self.register_buffer("epsilon", torch.ones(1))
        self.register_buffer("ladder", torch.zeros(1))

    def noise(self, generator: np.random.Generator, steps: int, ranks: Array) -> Array:
        """Zero where an environment is greedy. Elsewhere it drowns the values of all valid options."""
        explores = generator.random((steps, len(ranks))) < self.epsilon.item() ** (
            1 + self.ladder.item() * ranks
        )
        draws = generator.uniform(OVERWHELMING, 2 * OVERWHELMING, (steps, len(ranks), *self.noise_shape))
        return np.where(explores[..., None, None], draws, 0)

    def value(self, outputs: Tensor, actions: Tensor) -> Tensor:
        return (self._logits(outputs) * self.one_hot(actions)).sum(-1).mean(-1)


class Gaussian(nn.Module):
    """D independent normals, whose deviations are learned and do not depend on the observation."""

    def __init__(self, dimensions: int) -> None:
        super().__init__()
        self.noise_shape: tuple[int, ...] = (dimensions,)
        self.width = dimensions
        self.log_std = nn.Parameter(torch.zeros(dimensions))

    def noise(self, generator: np.random.Generator, steps: int, ranks: Array) -> Array:
        return generator.standard_normal((steps, len(ranks), *self.noise_shape))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return torch.addcmul(outputs, self.log_std.exp(), noise)

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs

    def log_prob(self, outputs: Tensor, actions: Tensor) -> Tensor:
        standard = (actions - outputs) * (-self.log_std).exp()
        return -(0.5 * standard.square() + self.log_std + HALF_LOG_TWO_PI).sum(-1)

    def entropy(self, outputs: Tensor) -> Tensor:
        return (self.log_std + 0.5 + HALF_LOG_TWO_PI).sum().expand(outputs.shape[:-1])


class Generated(nn.Module):
    """The outputs are the actions. Their noise went into the network, so they have no density."""

    def __init__(self, dimensions: int, noise: int) -> None:
        super().__init__()
        self.noise_shape: tuple[int, ...] = (noise,)
        self.width = dimensions

    def noise(self, generator: np.random.Generator, steps: int, ranks: Array) -> Array:
        return generator.standard_normal((steps, len(ranks), *self.noise_shape))

    def sample(self, outputs: Tensor, noise: Tensor) -> Tensor:
        return outputs

    def mode(self, outputs: Tensor) -> Tensor:
        return outputs
