"""Behaviour cloning with a conditional GAN, as in the baselines of Wang et al. (2023)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from callboard.core import seeds
from callboard.core.distributions import Categorical
from callboard.core.experiment import MAX_STEPS, Task
from callboard.core.interfaces import Progress
from callboard.core.messages import Demonstrations
from callboard.core.networks import PolicyNetwork, Trunk, seeded
from callboard.core.settings import setting, settings
from callboard.core.spaces import Array
from callboard.core.specs import Activation, DemonstrationSpec, PolicySpec
from callboard.learner.batches import Batch, example, in_batches, tensors
from callboard.learner.engine import Engine, Result
from callboard.learner.initial import start_from
from callboard.learner.normalisers import ObservationNormaliser
from callboard.learner.pieces import Adam, Flat, gradient, polyak
from callboard.learner.schedules import Schedule, scheduled


@settings
class GANBC:
    """GAN behaviour cloning from a dataset, for discrete and continuous actions."""

    updates: int = setting(10_000, "batches to learn from", min=1, max=MAX_STEPS)
    batch_size: int = setting(256, "demonstrations in an update", min=1, max=1_000_000)
    supervised: bool = setting(
        False, "clone plainly, by squared error or cross-entropy, with no discriminator"
    )
    learning_rate: float = setting(2e-4, "Adam's step size at the start, for both networks", above=0)
    learning_rate_schedule: Schedule = setting("constant", "how the step size falls over the horizon")
    learning_rate_floor: float = setting(0.01, "its share that is left at the end", above=0, max=1)
    adam_beta1: float = setting(0.5, "decay of Adam's mean gradient", min=0, max=0.999)
    tau: float = setting(0.005, "rate at which the acting copy follows the generator", above=0, max=1)
    noise: int = setting(10, "most dimensions of noise; never more than the action has", min=1, max=10_000)
    normalise_observations: bool = setting(True, "standardise real observations by their running moments")
    hidden: tuple[int, ...] = setting((256, 256, 256), "widths of both networks' layers", min=1, max=16_384)
    activation: Activation = setting("leaky_relu", "activation of the hidden layers")

    name: ClassVar[str] = "gan-bc"
    defaults: ClassVar[Mapping[str, Any]] = {"precision": "mixed"}
    metrics: ClassVar[Mapping[str, str]] = {
        "generator_loss": "Mean softplus(−D) of generated actions, or the supervised loss",
        "real_loss": "The discriminator's cross-entropy on demonstrations",
        "fake_loss": "The discriminator's cross-entropy on generated actions",
        "discriminator_loss": "The sum of those two",
        "learning_rate": "Adam's step size",
    }

    def policy(self, task: Task) -> PolicySpec:
        """For discrete actions the generator gives logits, and its noise is Gumbel's, added to them."""
        action, layers = task.spaces.action, (self.hidden, self.activation, self.normalise_observations)
        if action.kind == "choice":
            return task.policy(*layers)
        noise = 0 if self.supervised else min(self.noise, action.size)
        return task.policy(*layers, head="action", noise=noise, squash=True)

    def buffer(self, task: Task) -> DemonstrationSpec:
        return DemonstrationSpec(self.updates, self.batch_size)

    def learner(self, task: Task, device: str) -> GANBCLearner:
        return GANBCLearner(self, task, torch.device(device))


class Discriminator(nn.Module):
    def __init__(self, spec: PolicySpec, generator: PolicyNetwork) -> None:
        super().__init__()
        self.trunk = Trunk(spec, generator.inputs, extra=generator.distribution.width)
        self.head = nn.Linear(self.trunk.width, 1)

    def forward(self, inputs: list[Tensor], actions: Tensor) -> Any:
        return self.head(self.trunk(inputs, actions))


class State(NamedTuple):
    generator: Adam
    discriminator: Adam
    follower: Tensor  # The generator's Polyak average, which is the policy that acts.


class GANBCLearner:
    def __init__(self, gan: GANBC, task: Task, device: torch.device) -> None:
        self.gan, self.horizon, self.device = gan, task.horizon, device
        self.random = seeds.generator(task.seed, seeds.Stream.UPDATES)
        self.network = PolicyNetwork(gan.policy(task), task.seed)
        start_from(self.network, task)
        with seeded(task.seed, index=1):
            self.judge = Flat(Discriminator(gan.policy(task), self.network).to(device))
        self.generate, self.distribution = Flat(self.network.to(device)), self.network.distribution
        self.observations = ObservationNormaliser(self.network.inputs, task)
        batch = example(self.network, task.spaces, gan.batch_size, ())
        self.engine = Engine(
            self.supervised_step if gan.supervised else self.step,
            State(Adam.start(self.generate.read()), Adam.start(self.judge.read()), self.generate.read()),
            batch
            | {"inputs": batch["inputs"][: len(task.spaces.features)], "noise": self.noise(gan.batch_size)},
            scheduled=("learning_rate",),
            task=task,
            planned_updates=gan.updates * (1 if gan.supervised else 3),  # It has three networks' passes.
        )
        self.compilation = self.engine.compilation

    def step(self, state: State, batch: Batch, now: dict[str, Tensor]) -> Result[State]:
        inputs, real, distribution = batch["inputs"], batch["actions"], self.distribution
        if isinstance(distribution, Categorical):
            real = distribution.one_hot(real).flatten(1).float()

        def fool(parameters: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            fake = self.generate(parameters, inputs, batch["noise"])
            if isinstance(distribution, Categorical):
                fake = distribution.relaxed(fake, batch["noise"])
            loss = softplus(-self.judge(state.discriminator.parameters, inputs, fake)).mean()
            return loss, (loss, fake.detach())

        def tell(parameters: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            on_real = softplus(-self.judge(parameters, inputs, real)).mean()
            on_fake = softplus(self.judge(parameters, inputs, fake)).mean()
            loss = on_real + on_fake
            return loss, {"real_loss": on_real, "fake_loss": on_fake, "discriminator_loss": loss}

        gradients, (fooling, fake) = gradient(fool, state.generator.parameters)
        state = self.step_generator(state, gradients, now)
        gradients, metrics = gradient(tell, state.discriminator.parameters)
        discriminator = state.discriminator.step(
            gradients, now["learning_rate"], betas=(self.gan.adam_beta1, 0.999)
        )
        return Result(state._replace(discriminator=discriminator), {"generator_loss": fooling, **metrics})

    def supervised_step(self, state: State, batch: Batch, now: dict[str, Tensor]) -> Result[State]:
        def loss(parameters: Tensor) -> tuple[Tensor, Tensor]:
            outputs = self.generate(parameters, batch["inputs"])
            if isinstance(self.distribution, Categorical):
                return (mean := -self.distribution.log_prob(outputs, batch["actions"]).mean()), mean
            return (mean := (outputs - batch["actions"]).square().mean()), mean

        gradients, mean = gradient(loss, state.generator.parameters)
        return Result(self.step_generator(state, gradients, now), {"generator_loss": mean})

    def step_generator(self, state: State, gradients: Tensor, now: dict[str, Tensor]) -> State:
        generator = state.generator.step(gradients, now["learning_rate"], betas=(self.gan.adam_beta1, 0.999))
        follower = polyak(state.follower, generator.parameters, self.gan.tau)
        return state._replace(generator=generator, follower=follower)

    def update(self, batch: Demonstrations) -> Progress:
        gan, observations = self.gan, tensors(batch.observations, self.device)
        schedule = gan.learning_rate_schedule, gan.learning_rate, gan.learning_rate_floor
        now = {"learning_rate": scheduled(*schedule, batch.first / gan.batch_size / self.horizon)}
        with self.observations.learning_from(observations):
            data = {
                "inputs": self.network.inputs(observations),
                "actions": tensors(batch.actions, self.device),
                "noise": self.noise(len(batch.actions)),
            }
            self.engine.run(in_batches(data, gan.batch_size), now)
        self.generate.write(self.engine.state.follower)
        progress = self.engine.finish_round()
        return Progress(progress.updates, progress.metrics | now)

    def noise(self, rows: int) -> Tensor:
        noise: Tensor = tensors(self.distribution.noise(self.random, 1, np.zeros(rows))[0], self.device)
        return noise.float()

    def weights(self) -> dict[str, Array]:
        return self.network.arrays()
