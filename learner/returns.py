"""Returns and advantages. Time is the first axis: `[T, N]`."""

import torch
from torch import Tensor


def discounted_sum(values: Tensor, decay: Tensor) -> Tensor:
    """y[t] = values[t] + decay[t] · y[t + 1], in log₂ T passes that each double the span summed so far."""
    sums, decay, span = values.clone(), decay.clone(), 1
    while span < len(sums):
        sums[:-span] += decay[:-span] * sums[span:]
        decay[:-span] = decay[:-span] * decay[span:]
        span *= 2
    return sums


def gae(
    rewards: Tensor,
    values: Tensor,
    final_values: Tensor,
    terminated: Tensor,
    truncated: Tensor,
    gamma: float,
    lambda_: float,
) -> Tensor:
    """Generalised advantage estimates (Schulman et al., 2016).

    `values` is `[T + 1, N]`. `final_values`, `[K]`, are those of the truncated episodes' last observations,
    in row-major order. A termination stops the bootstrap, and either kind of ending cuts the trace.
    """
    next_values = torch.where(terminated, 0, values[1:]).masked_scatter(truncated, final_values)
    errors = rewards + gamma * next_values - values[:-1]
    return discounted_sum(errors, (~(terminated | truncated)).to(errors.dtype) * (gamma * lambda_))
