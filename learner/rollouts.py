"""A round's segment as tensors on the learner's device, and its shuffled minibatches."""

import math

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from callboard.core.messages import Segment
from callboard.core.spaces import Array
from callboard.learner.engine import Batch


class Rollout:
    """Shapes are the segment's, except where a comment says otherwise. Row t · N + n is step t of env n."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        def tensor(array: Array) -> Tensor:
            return torch.tensor(array, device=device)

        leaves = zip(segment.observations, segment.final_observations, strict=True)
        # [(T + 1) · N + K, ...]: the rows, then every other observation that a return bootstraps from.
        self.observations = [
            torch.from_numpy(np.concatenate([*seen, finals])).to(device) for seen, finals in leaves
        ]
        self.actions = tensor(segment.actions).flatten(0, 1)  # [T · N, D]
        self.log_probs = tensor(segment.log_probs).flatten()  # [T · N]
        self.rewards = tensor(segment.rewards).float()
        self.terminated, self.truncated = tensor(segment.terminated), tensor(segment.truncated)
        self.transitions = tensor(np.flatnonzero(segment.valid))  # The rows that are no autoreset step.

    def split_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The values of `observations`, as `[T + 1, N]` and, for the final observations, `[K]`."""
        steps, envs = self.rewards.shape
        return values[: (steps + 1) * envs].view(steps + 1, envs), values[(steps + 1) * envs :]


def minibatches(data: Batch, rows: Tensor, size: int, generator: np.random.Generator) -> Batch:
    """One epoch over `rows` of `data`, as `[U, size, ...]`, with a `mask` that is 0 on padding.

    Padding is spread evenly, so that no minibatch is a small remainder that takes a full step.
    """
    count = math.ceil(len(rows) / size)
    dealt = np.arange(count * size).reshape(size, count).T
    order = rows[generator.permutation(len(rows))[dealt.ravel() % len(rows)]]
    batches: Batch = pytree.tree_map(
        lambda leaf: leaf.index_select(0, order).unflatten(0, (count, size)), data
    )
    return batches | {"mask": torch.tensor(dealt < len(rows), dtype=torch.float32, device=rows.device)}
