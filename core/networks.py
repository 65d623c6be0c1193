"""The networks that actors, learners and stored policies share."""

import contextlib
import itertools
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn

from callboard.core import seeds
from callboard.core.distributions import Categorical, EpsilonGreedy, Gaussian
from callboard.core.spaces import Array, Leaf
from callboard.core.specs import PolicySpec

OBSERVATION_LIMIT = 10.0  # In standard deviations.


@contextlib.contextmanager
def one_thread() -> Iterator[None]:
    """The order of a sum, and so its last bit, depends on the number of threads that share it."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


@contextlib.contextmanager
def seeded(seed: int, index: int = 0) -> Iterator[None]:
    """Layers built in here start from the run's seed, and leave the caller's generator as it was."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(
            int(seeds.generator(seed, seeds.Stream.NETWORK, index).integers(2**63))
        )
        yield


class Tanh(nn.Module):
    """tanh x = 2σ(2x) − 1. Torch's sigmoid is several times faster than its tanh on a CPU."""

    minus_one: Tensor

    def __init__(self) -> None:
        super().__init__()
        # A Python number would be wrapped into a tensor on each call.
        self.register_buffer("minus_one", torch.tensor(-1.0), persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        return torch.add(self.minus_one, torch.sigmoid(x + x), alpha=2)


class Standardise(nn.Module):
    """A real leaf as a flat vector. The learner sets `mean` and `scale`, and they travel with the weights."""

    mean: Tensor
    scale: Tensor

    def __init__(self, leaf: Leaf, limit: float) -> None:
        super().__init__()
        self.width, self.limit = leaf.size, limit
        self.register_buffer("mean", torch.zeros(leaf.size))
        self.register_buffer("scale", torch.ones(leaf.size))

    def forward(self, values: Tensor) -> Tensor:
        return (
            (values.reshape(-1, self.width).float() - self.mean)
            .mul_(self.scale)
            .clamp_(-self.limit, self.limit)
        )


class OneHot(nn.Module):
    """A choice leaf as a flat vector, with one block for each component."""

    offsets: Tensor

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        *starts, self.width = itertools.accumulate(leaf.options, initial=0)
        self.register_buffer("offsets", torch.from_numpy(np.subtract(starts, leaf.low)), persistent=False)

    def forward(self, values: Tensor) -> Tensor:
        places = values.reshape(-1, len(self.offsets)).long() + self.offsets
        return torch.zeros(len(places), self.width, device=places.device).scatter_(1, places, 1.0)


class Pixels(nn.Module):
    """An image leaf as `[B, C, H, W]`, still in `uint8`. Its shortest end axis holds the channels."""

    def __init__(self, leaf: Leaf) -> None:
        super().__init__()
        self.stored = leaf.shape if len(leaf.shape) == 3 else (1, *leaf.shape)
        self.order = (0, 1, 2) if self.stored[0] <= self.stored[2] else (2, 0, 1)
        self.shape = tuple(self.stored[axis] for axis in self.order)

    def forward(self, values: Tensor) -> Tensor:
        return values.reshape(-1, *self.stored).permute(0, *(axis + 1 for axis in self.order))


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015): `uint8 [B, C, H, W]` to `[B, 512]`."""

    width = 512

    def __init__(self, channels: int, rows: int, columns: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for filters, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            self.layers.extend(nn.Sequential(nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()))
            channels, rows, columns = filters, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        self.layers.extend(
            nn.Sequential(nn.Flatten(), nn.Linear(channels * rows * columns, self.width), nn.ReLU())
        )

    def forward(self, images: Tensor) -> Tensor:
        encoded: Tensor = self.layers(images.contiguous(memory_format=torch.channels_last) / 255)
        return encoded


class Inputs(nn.ModuleList):
    """From raw observations to network inputs, leaf by leaf. It has no parameters."""

    def __init__(self, spec: PolicySpec) -> None:
        super().__init__()
        for leaf in spec.spaces.features:
            if leaf.kind == "real":
                self.append(Standardise(leaf, OBSERVATION_LIMIT if spec.normalise else torch.inf))
            else:
                self.append(OneHot(leaf) if leaf.kind == "choice" else Pixels(leaf))

    def forward(self, observations: Sequence[Tensor]) -> list[Tensor]:
        """All leading axes of the observations become one. An action mask after them is passed on."""
        masks = [mask.flatten(0, -2) for mask in observations[len(self) :]]
        return [prepare(values) for prepare, values in zip(self, observations, strict=False)] + masks


class Trunk(nn.Module):
    """From inputs to features `[B, width]`: a CNN for each image, then the hidden layers over everything."""

    def __init__(self, spec: PolicySpec, inputs: Inputs) -> None:
        super().__init__()
        self.encoders, self.layers, self.width = nn.ModuleDict(), nn.Sequential(), 0
        self.leaves = len(inputs)
        for index, part in enumerate(inputs):
            if isinstance(part, Pixels):
                self.encoders[str(index)] = NatureCNN(*part.shape)
            self.width += part.width if isinstance(part, Standardise | OneHot) else NatureCNN.width
        for width in spec.hidden:
            self.layers.append(nn.Linear(self.width, width))
            self.layers.append(Tanh() if spec.activation == "tanh" else nn.ReLU())
            self.width = width

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        parts = list(inputs[: self.leaves])
        for index, encoder in self.encoders.items():
            parts[int(index)] = encoder(parts[int(index)])
        features: Tensor = self.layers(parts[0] if len(parts) == 1 else torch.cat(parts, dim=1))
        return features


class Dueling(nn.Linear):
    """Q = V + A − mean A (Wang et al., 2016). The first output is V."""

    def __init__(self, width: int, actions: int) -> None:
        super().__init__(width, 1 + actions)

    def forward(self, features: Tensor) -> Tensor:
        value, advantages = super().forward(features).split([1, self.out_features - 1], dim=1)
        return torch.add(value, advantages - advantages.mean(1, keepdim=True))


class PolicyNetwork(nn.Module):
    """From what `inputs` makes of raw observations to the outputs that `distribution` turns into actions."""

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        action = spec.spaces.action
        choices = Categorical if spec.head == "distribution" else EpsilonGreedy
        self.distribution = choices(action.options) if action.kind == "choice" else Gaussian(action.size)
        self.inputs = Inputs(spec)
        with seeded(seed):
            self.trunk = Trunk(spec, self.inputs)
            self.head = (Dueling if spec.head == "dueling" else nn.Linear)(
                self.trunk.width, self.distribution.width
            )

    def forward(self, inputs: Sequence[Tensor]) -> Tensor:
        return self.outputs(self.trunk(inputs), inputs)

    def outputs(self, features: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Masked options become impossible here, and so for sampling, entropy and every argmax alike."""
        outputs: Tensor = self.head(features)
        if len(inputs) > self.trunk.leaves and isinstance(self.distribution, Categorical):
            return self.distribution.masked(outputs, inputs[-1])
        return outputs

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.state_dict().items()}

    def load(self, arrays: dict[str, Array]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
