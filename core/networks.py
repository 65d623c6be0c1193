"""The networks that actors, learners and stored policies share."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

from callboard.core import seeds
from callboard.core.distributions import Categorical, EpsilonGreedy, Gaussian, Generated
from callboard.core.errors import InputError, users_traceback
from callboard.core.inputs import Inputs, OneHot, Pixels, Standardise
from callboard.core.spaces import ActionMap, Array
from callboard.core.specs import PolicySpec


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    """The order of a sum, and so its last bit, depends on the number of threads that share it."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def has_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return bool(torch.cuda.is_bf16_supported(including_emulation=False))
    return torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()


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


ACTIVATIONS: dict[str, Callable[[], nn.Module]] = {
    "tanh": Tanh,
    "relu": nn.ReLU,
    "leaky_relu": functools.partial(nn.LeakyReLU, 0.1),
}


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015): `uint8 [B, C, H, W]` to `[B, 512]`."""

    width = 512

    def __init__(self, channels: int, rows: int, columns: int, mixed: bool) -> None:
        super().__init__()
        self.layers, self.mixed = nn.Sequential(), mixed
        for filters, kernel, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1)):
            self.layers.extend(nn.Sequential(nn.Conv2d(channels, filters, kernel, stride), nn.ReLU()))
            channels, rows, columns = filters, (rows - kernel) // stride + 1, (columns - kernel) // stride + 1
        self.layers.extend(
            nn.Sequential(nn.Flatten(), nn.Linear(channels * rows * columns, self.width), nn.ReLU())
        )

    def for_acting(self) -> None:
        """Keep the weights in the form that `forward` would otherwise give them anew at each call."""
        dtype = torch.bfloat16 if self.mixed and has_bfloat16(torch.device("cpu")) else torch.float32
        self.to(dtype=dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]

    def forward(self, images: Tensor) -> Tensor:
        images = images.contiguous(memory_format=torch.channels_last)
        if not (self.mixed and has_bfloat16(images.device)):
            return cast(Tensor, self.layers(images / 255))
        with torch.autocast(images.device.type, torch.bfloat16):
            return cast(Tensor, self.layers(images.bfloat16() / 255).float())


class UsersEncoder(nn.Module):
    """The user's module, given one float tensor for each leaf, in its own shape. Images lie in [0, 1].

    It always runs in evaluation mode, so that a row's features depend on that row and the weights alone.
    """

    def __init__(self, encoder: Any, inputs: Inputs) -> None:
        super().__init__()
        self.shapes = [part.shape for part in inputs if isinstance(part, Standardise | OneHot | Pixels)]
        try:
            self.module = (
                (copy.deepcopy(encoder) if isinstance(encoder, nn.Module) else encoder()).cpu().eval()
            )
            with torch.no_grad():  # This call also gives lazy layers their shapes.
                self.width: int = self([torch.zeros(2, *shape) for shape in self.shapes]).shape[1]
        except Exception as error:
            shapes = ", ".join(str(["B", *shape]).replace("'", "") for shape in self.shapes)
            raise InputError(
                f"The encoder must be an nn.Module, or make one with no arguments, that takes {shapes} and "
                f"gives [B, features].\n{users_traceback(error)}"
            ) from None

    def forward(self, parts: Sequence[Tensor]) -> Tensor:
        shaped = (part.reshape(-1, *shape) for part, shape in zip(parts, self.shapes, strict=True))
        features: Tensor = self.module(
            *(part / 255 if part.dtype == torch.uint8 else part for part in shaped)
        )
        return features.flatten(1)


class Trunk(nn.Module):
    """From inputs to features `[B, width]`: the encoder or a CNN for each image, then the hidden layers.

    `extra` more numbers, such as noise or an action, join the first hidden layer as its last columns.
    """

    def __init__(self, spec: PolicySpec, inputs: Inputs, extra: int = 0) -> None:
        super().__init__()
        self.leaves, self.width = len(inputs), extra
        self.encoder = None if spec.encoder is None else UsersEncoder(spec.encoder, inputs)
        self.cnns, self.layers = nn.ModuleDict(), nn.Sequential()
        if self.encoder is not None:
            self.width += self.encoder.width
        else:
            for index, part in enumerate(inputs):
                if isinstance(part, Pixels):
                    self.cnns[str(index)] = NatureCNN(*part.shape, spec.mixed)
                self.width += part.width if isinstance(part, Standardise | OneHot) else NatureCNN.width
        for width in spec.hidden:
            self.layers.append(nn.Linear(self.width, width))
            self.layers.append(ACTIVATIONS[spec.activation]())
            self.width = width

    def forward(self, inputs: Sequence[Tensor], *extra: Tensor) -> Tensor:
        parts = list(inputs[: self.leaves])
        if self.encoder is not None:
            parts = [self.encoder(parts)]
        for index, cnn in self.cnns.items():
            parts[int(index)] = cnn(parts[int(index)])
        parts += extra
        features = parts[0] if len(parts) == 1 else torch.cat(parts, dim=1)
        for layer in self.layers:  # In a small network, the search for hooks costs as much as the work.
            features = layer.forward(features)
        return features


class Dueling(nn.Linear):
    """Q = V + A − mean A (Wang et al., 2016). The first output is V."""

    def __init__(self, width: int, actions: int) -> None:
        super().__init__(width, 1 + actions)

    def forward(self, features: Tensor) -> Tensor:
        actions = self.out_features - 1
        value, advantages = super().forward(features).split_with_sizes([1, actions], 1)
        return torch.sub(value, advantages.sum(1, keepdim=True), alpha=1 / actions) + advantages


class PolicyNetwork(nn.Module):
    """From what `inputs` makes of raw observations to the outputs that `distribution` turns into actions."""

    bounded: Tensor

    def __init__(self, spec: PolicySpec, seed: int = 0) -> None:
        super().__init__()
        action, self.noise = spec.spaces.action, spec.noise
        self.distribution: Categorical | Gaussian | Generated
        if action.kind == "choice":
            self.distribution = (Categorical if spec.head == "distribution" else EpsilonGreedy)(
                action.options
            )
        else:
            self.distribution = (
                Generated(action.size, spec.noise) if spec.head == "action" else Gaussian(action.size)
            )
        self.inputs, self.squash = Inputs(spec), Tanh() if spec.squash else None
        self.register_buffer("bounded", torch.from_numpy(ActionMap(action).bounded), persistent=False)
        with seeded(seed):
            self.trunk = Trunk(spec, self.inputs, spec.noise)
            self.head = (Dueling if spec.head == "dueling" else nn.Linear)(
                self.trunk.width, self.distribution.width
            )

    def forward(self, inputs: Sequence[Tensor], noise: Tensor | None = None) -> Tensor:
        """Only a generator reads `noise`, and takes None for zeros."""
        if not self.noise:
            return self.outputs(self.trunk.forward(inputs), inputs)
        noise = self.head.weight.new_zeros(inputs[0].shape[0], self.noise) if noise is None else noise
        return self.outputs(self.trunk(inputs, noise), inputs)

    def outputs(self, features: Tensor, inputs: Sequence[Tensor]) -> Tensor:
        """Masked options become impossible here, and so for sampling, entropy and every argmax alike."""
        outputs = self.head.forward(features)
        if len(inputs) > self.trunk.leaves and isinstance(self.distribution, Categorical):
            return self.distribution.masked(outputs, inputs[-1])
        return outputs if self.squash is None else torch.where(self.bounded, self.squash(outputs), outputs)

    def act(self, observations: Sequence[Tensor], noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The actions for raw observations, greedy without `noise`, and the outputs that they came from."""
        outputs = self.forward(self.inputs.forward(observations), noise)
        if noise is None:
            return self.distribution.mode(outputs), outputs
        return self.distribution.sample(outputs, noise), outputs

    def arrays(self) -> dict[str, Array]:
        return {name: tensor.to("cpu", copy=True).numpy() for name, tensor in self.state_dict().items()}

    def load(self, arrays: dict[str, Array]) -> None:
        self.load_state_dict({name: torch.tensor(array) for name, array in arrays.items()})
