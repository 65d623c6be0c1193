"""How an algorithm describes the policy and the buffer that it needs. The runtime builds them from this."""

from dataclasses import dataclass
from typing import Any, ClassVar, Literal

from callboard.core.messages import Demonstrations, Segment, Transitions
from callboard.core.spaces import Spaces

Activation = Literal["tanh", "relu", "leaky_relu"]


@dataclass(frozen=True)
class PolicySpec:
    spaces: Spaces
    hidden: tuple[int, ...]
    activation: Activation
    normalise: bool  # Whether real observations are standardised and clipped.
    # What the last layer gives: a distribution's parameters, Q-values to act on ε-greedily, or the action.
    head: Literal["distribution", "q", "dueling", "action"] = "distribution"
    noise: int = 0  # Dimensions of noise that join the inputs.
    squash: bool = False  # Whether the outputs for bounded real actions pass through tanh.
    encoder: Any = None  # The user's own: an `nn.Module`, or a function or class that makes one.
    mixed: bool = False  # Whether the CNN computes in bfloat16, where that is native. Only training does.


@dataclass(frozen=True)
class RolloutSpec:
    """Each round takes `steps` steps of every environment, and the learner gets them once, whole.

    With `whole_episodes` it takes one episode of each instead, and `steps` is the longest allowed.
    """

    steps: int
    whole_episodes: bool = False

    shards: ClassVar[int] = 1
    batch: ClassVar[type] = Segment


@dataclass(frozen=True, kw_only=True)
class ReplaySpec:
    """Each round adds `steps` steps of every environment, and the learner gets samples of all that is held.

    After n transitions it has had ⌊(n − `warmup`) · `updates_per_step`⌋ batches.
    """

    steps: int
    capacity: int
    warmup: int
    batch_size: int
    updates_per_step: float
    gamma: float
    n_step: int = 1
    priority_exponent: float = 0.0  # A transition's chance goes as its priority to this power.
    shards: int = 1

    whole_episodes: ClassVar[bool] = False
    batch: ClassVar[type] = Transitions


@dataclass(frozen=True)
class DemonstrationSpec:
    """No environment is stepped for training. The learner gets `updates` batches, drawn from a dataset."""

    updates: int
    batch_size: int

    steps: ClassVar[int] = 0
    whole_episodes: ClassVar[bool] = False
    shards: ClassVar[int] = 1
    batch: ClassVar[type] = Demonstrations


BufferSpec = RolloutSpec | ReplaySpec | DemonstrationSpec
