"""Running statistics of observations and returns."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor

from callboard.core.experiment import Task
from callboard.core.inputs import Inputs, Standardise


class Moments:
    """The mean and population variance of all rows so far, merged batch by batch (Chan et al., 1979)."""

    def __init__(self, width: int, device: torch.device) -> None:
        self.count = 0
        self._mean = torch.zeros(width, dtype=torch.float64, device=device)
        self._variance = torch.ones_like(self._mean)

    @property
    def mean(self) -> Tensor:
        return self._mean.float()

    @property
    def deviation(self) -> Tensor:
        return (self._variance + 1e-8).sqrt().float()

    def update(self, values: Tensor) -> None:
        rows = values.reshape(-1, len(self._mean)).double()
        self.count += len(rows)
        mean, share = rows.mean(0), len(rows) / self.count
        variance, shift = (rows - mean).square().mean(0), mean - self._mean
        self._mean = self._mean + share * shift
        self._variance = (1 - share) * (self._variance + share * shift.square()) + share * variance


class ObservationNormaliser:
    """Keeps a network's `Standardise` layers at the moments of the observations so far.

    Those of an earlier policy stay as they are, since its weights mean nothing without them.
    """

    def __init__(self, inputs: Inputs, task: Task) -> None:
        self._fitted = False
        self._leaves = {
            index: (layer, Moments(layer.width, layer.mean.device))
            for index, layer in enumerate(inputs)
            if inputs.normalise and task.initial is None and isinstance(layer, Standardise)
        }

    @contextlib.contextmanager
    def learning_from(self, observations: list[Tensor], rows: Tensor | slice = slice(None)) -> Iterator[None]:
        """Take in `rows` of `observations` after the updates that use them. The first are its warm-up."""
        was_fitted, self._fitted = self._fitted, True
        if not was_fitted:
            self._update(observations, rows)
        yield
        if was_fitted:
            self._update(observations, rows)

    def _update(self, observations: list[Tensor], rows: Tensor | slice) -> None:
        for index, (layer, moments) in self._leaves.items():
            moments.update(observations[index].double()[rows])
            layer.mean.copy_(moments.mean)
            layer.scale.copy_(1 / moments.deviation)
