"""How an algorithm describes the policy and the buffer that it needs. The runtime builds them from this."""

from dataclasses import dataclass
from typing import Literal

from callboard.core.spaces import Spaces

Activation = Literal["tanh", "relu"]


@dataclass(frozen=True)
class PolicySpec:
    spaces: Spaces
    hidden: tuple[int, ...]
    activation: Activation
    normalise: bool  # Whether real observations are standardised and clipped.


@dataclass(frozen=True)
class RolloutSpec:
    """Each round takes `steps` steps of every environment, and the learner gets them once, whole."""

    steps: int
