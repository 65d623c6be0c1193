"""The pieces that an algorithm's step is written with. Each is a pure function of flat parameter vectors."""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

# Adam's moments for a dead unit would decay into subnormal numbers and stay there, where a CPU is slow.
NEGLIGIBLE = 1e-30


class Flat:
    """A module as a function of one vector, so that clipping and Adam are each a single pass.

    Frozen parameters stay out of it.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = module
        self.trained = {name: own for name, own in module.named_parameters() if own.requires_grad}

    def __call__(self, parameters: Tensor, *args: Any) -> Any:
        return torch.func.functional_call(self.module, self._split(parameters), args)

    def read(self) -> Tensor:
        """The module's own parameters."""
        return torch.cat([own.detach().flatten() for own in self.trained.values()])

    def belongs_to(self, part: nn.Module) -> Tensor:
        """For each number in the vector, whether it is one of `part`'s."""
        theirs = set(part.parameters())
        return torch.cat(
            [own.new_full((own.numel(),), own in theirs, dtype=torch.bool) for own in self.trained.values()]
        )

    @torch.no_grad()
    def write(self, parameters: Tensor) -> None:
        for own, value in zip(self.trained.values(), self._split(parameters).values(), strict=True):
            own.copy_(value)

    def _split(self, parameters: Tensor) -> dict[str, Tensor]:
        parts = parameters.split([own.numel() for own in self.trained.values()])
        return {
            name: part.view(own.shape) for (name, own), part in zip(self.trained.items(), parts, strict=True)
        }


def gradient[T](loss: Callable[[Tensor], tuple[Tensor, T]], parameters: Tensor) -> tuple[Tensor, T]:
    """The gradient of `loss(parameters)[0]`, and whatever `loss` returns beside it."""
    with torch.enable_grad():
        leaf = parameters.detach().requires_grad_()
        value, extras = loss(leaf)
        return torch.autograd.grad(value, leaf)[0], extras


def clip_norm(gradients: Tensor, limit: float) -> tuple[Tensor, Tensor]:
    """The gradients, shrunk to a norm of `limit` unless that is 0, and their norm before."""
    norm = gradients.square().sum().sqrt()
    return gradients * (limit / (norm + 1e-6)).clamp(max=1) if limit else gradients, norm


def clip_value(gradients: Tensor, limit: float) -> Tensor:
    """Each component held within ±`limit`, unless that is 0. One that is not finite stays so, to be seen."""
    return (
        torch.where(gradients.isfinite(), gradients.clamp(-limit, limit), gradients) if limit else gradients
    )


def polyak(follower: Tensor, leader: Tensor, tau: float) -> Tensor:
    return torch.lerp(follower, leader, tau)


class Adam(NamedTuple):
    """Parameters with their optimiser's state (Kingma and Ba, 2015)."""

    parameters: Tensor
    mean: Tensor
    square: Tensor
    steps: Tensor

    @classmethod
    def start(cls, parameters: Tensor) -> Self:
        return cls(
            parameters, torch.zeros_like(parameters), torch.zeros_like(parameters), parameters.new_zeros(())
        )

    def step(
        self,
        gradients: Tensor,
        rate: Tensor,
        *,
        betas: tuple[float, float] = (0.9, 0.999),
        epsilon: float = 1e-8,
    ) -> Adam:
        steps = self.steps + 1
        mean = (betas[0] * self.mean + (1 - betas[0]) * gradients).hardshrink(NEGLIGIBLE)
        square = (betas[1] * self.square + (1 - betas[1]) * gradients.square()).clamp(min=NEGLIGIBLE)
        corrections = [1 / (1 - beta**steps) for beta in betas]
        change = mean * (rate * corrections[0]) / ((square * corrections[1]).sqrt() + epsilon)
        return Adam(self.parameters - change, mean, square, steps)


def masked_mean(values: Tensor, mask: Tensor) -> Tensor:
    """The mean over the rows where `mask` is 1. Padding has 0, and must itself be finite."""
    return (values * mask).sum() / mask.sum()


def standardise(values: Tensor, mask: Tensor) -> Tensor:
    """Zero mean and unit population deviation. Equal values, or a single one, give zeros."""
    centred = values - masked_mean(values, mask)
    return centred / (masked_mean(centred.square(), mask).sqrt() + 1e-8)
