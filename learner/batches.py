"""What the buffer sends, as tensors on the learner's device and in batches."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from callboard.core.messages import Segment
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import Spaces
from callboard.learner import cuda

Batch = dict[str, Any]  # Tensors, or lists of them, each `[B, ...]`. Noise is one more entry.


def tensors(arrays: Any, device: torch.device) -> Any:
    """A copy on `device` of an array, or of a list or dict of them. What is there already stays as it is."""
    return pytree.tree_map_only(np.ndarray, cuda.upload if device.type == "cuda" else torch.tensor, arrays)


class Rollout:
    """Shapes are the segment's, except where a comment says otherwise. Row t · N + n is step t of env n."""

    def __init__(self, segment: Segment, device: torch.device) -> None:
        leaves = zip(*tensors([segment.observations, segment.final_observations], device), strict=True)
        # [(T + 1) · N + K, ...]: the rows, then every other observation that a return bootstraps from.
        self.observations = [torch.cat([seen.flatten(0, 1), finals]) for seen, finals in leaves]
        self.actions = tensors(segment.actions, device).flatten(0, 1)  # [T · N, D]
        self.log_probs = tensors(segment.log_probs, device).flatten()  # [T · N]
        self.rewards = tensors(segment.rewards, device).float()
        self.terminated, self.truncated = tensors([segment.terminated, segment.truncated], device)
        self.transitions = tensors(np.flatnonzero(segment.valid), device)  # The rows that are valid.

    def split_values(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """The values of `observations`, as `[T + 1, N]` and, for the final observations, `[K]`."""
        steps, envs = self.rewards.shape
        return values[: (steps + 1) * envs].view(steps + 1, envs), values[(steps + 1) * envs :]


def in_batches(data: Batch, size: int) -> Batch:
    """Rows `[U · size, ...]` as `[U, size, ...]`."""
    batches: Batch = pytree.tree_map(lambda leaf: leaf.unflatten(0, (len(leaf) // size, size)), data)
    return batches


def example(network: PolicyNetwork, spaces: Spaces, size: int, scalars: tuple[str, ...]) -> Batch:
    """A batch with the shapes of a real one: `inputs`, `actions`, and a number in each row for `scalars`."""
    device = network.head.weight.device
    return {
        "inputs": network.inputs(tensors(spaces.blank_observations(size), device)),
        "actions": tensors(spaces.blank_actions(size), device),
        **dict.fromkeys(scalars, torch.ones(size, device=device)),
    }


def minibatches(data: Batch, rows: Tensor, size: int, generator: np.random.Generator) -> Batch:
    """One epoch over `rows` of `data`, as `[U, size, ...]`, with a `mask` that is 0 on padding.

    Padding is spread evenly, so that no minibatch is a small remainder that takes a full step.
    """
    count = math.ceil(len(rows) / size)
    dealt = np.arange(count * size).reshape(size, count).T
    order = rows[tensors(generator.permutation(len(rows))[dealt.ravel() % len(rows)], rows.device)]
    batches = in_batches(pytree.tree_map(lambda leaf: leaf.index_select(0, order), data), size)
    return batches | {"mask": tensors((dealt < len(rows)).astype(np.float32), rows.device)}
