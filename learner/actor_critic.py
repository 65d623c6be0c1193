"""A policy network with a value network beside it."""

import math
from typing import cast

import torch
from torch import Tensor, nn

from callboard.core.distributions import Categorical, Gaussian
from callboard.core.experiment import Task
from callboard.core.networks import PolicyNetwork, Trunk, seeded
from callboard.core.specs import PolicySpec
from callboard.learner.initial import start_from

CHUNK = 1024  # Rows in one pass without gradients, which bounds the memory that activations take.


class ActorCritic(nn.Module):
    """Takes inputs that `policy.inputs` has prepared. Callboard's own layers start orthogonal."""

    def __init__(
        self, spec: PolicySpec, task: Task, *, shared: bool = False, initial_std: float = 1.0
    ) -> None:
        super().__init__()
        self.policy = PolicyNetwork(spec, task.seed)
        with seeded(task.seed, index=1):
            self.value_trunk = None if shared else Trunk(spec, self.policy.inputs)
            self.value_head = nn.Linear(self.policy.trunk.width, 1)
            gains: dict[nn.Module, float] = {self.policy.head: 0.01, self.value_head: 1.0}
            for name, layer in self.named_modules():
                if (
                    isinstance(layer, nn.Linear | nn.Conv2d)
                    and ".encoder." not in name
                    and layer.bias is not None
                ):
                    nn.init.orthogonal_(layer.weight, gains.get(layer, math.sqrt(2)))
                    nn.init.zeros_(layer.bias)
                elif isinstance(layer, Gaussian):
                    nn.init.constant_(layer.log_std, math.log(initial_std))
        start_from(self.policy, task)

    def forward(self, inputs: list[Tensor], actions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The log-probabilities of `actions`, the policy's entropies and the values, each `[B]`."""
        features = self.policy.trunk(inputs)
        distribution = cast(Categorical | Gaussian, self.policy.distribution)
        outputs = self.policy.outputs(features, inputs)
        values = self.value_head(features if self.value_trunk is None else self.value_trunk(inputs))
        return distribution.log_prob(outputs, actions), distribution.entropy(outputs), values[:, 0]

    @torch.inference_mode()
    def assess(self, inputs: list[Tensor], actions: Tensor) -> tuple[Tensor, Tensor]:
        """Log-probabilities for the first `len(actions)` rows of `inputs`, and values for all of them."""
        padded = nn.functional.pad(actions, (0, 0, 0, len(inputs[0]) - len(actions)))
        chunks = zip(*(tensor.split(CHUNK) for tensor in (*inputs, padded)), strict=True)
        log_probs, _, values = zip(*(self(chunk[:-1], chunk[-1]) for chunk in chunks), strict=True)
        return torch.cat(log_probs)[: len(actions)], torch.cat(values)
