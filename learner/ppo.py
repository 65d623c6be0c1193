"""Proximal policy optimisation (Schulman et al., 2017)."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import torch
from torch import Tensor

from callboard.core import seeds
from callboard.core.experiment import Task
from callboard.core.interfaces import Progress
from callboard.core.messages import Segment
from callboard.core.settings import setting, settings
from callboard.core.spaces import Array
from callboard.core.specs import Activation, PolicySpec, RolloutSpec
from callboard.learner.actor_critic import ActorCritic
from callboard.learner.batches import Batch, Rollout, example, minibatches
from callboard.learner.engine import Engine, Result
from callboard.learner.normalisers import Moments, ObservationNormaliser
from callboard.learner.pieces import Adam, Flat, clip_norm, gradient, masked_mean, standardise
from callboard.learner.returns import gae
from callboard.learner.schedules import Schedule, scheduled


@settings
class PPO:
    """Proximal policy optimisation, for discrete and continuous actions."""

    rollout_steps: int = setting(64, "steps of each environment in a round", min=1, max=1_000_000)
    minibatch_size: int = setting(64, "most transitions in an update", min=1, max=100_000_000)
    epochs: int = setting(10, "passes over each round's transitions", min=1, max=1_000)
    gamma: float = setting(0.99, "discount", min=0, max=1)
    gae_lambda: float = setting(0.95, "decay of the advantage trace", min=0, max=1)
    learning_rate: float = setting(6e-4, "Adam's step size at the start", above=0)
    learning_rate_schedule: Schedule = setting("linear", "how the step size falls over the horizon")
    learning_rate_floor: float = setting(0.01, "its share that is left at the end", above=0, max=1)
    clip_range: float = setting(0.2, "how far the probability ratio may move from 1", above=0)
    clip_schedule: Schedule = setting("constant", "how the clip range falls")
    clip_floor: float = setting(0.1, "its share that is left at the end", above=0, max=1)
    clip_horizon: int = setting(0, "steps over which it falls; 0 is the run's horizon", min=0)
    value_clip: float = setting(0.0, "how far a value may move in a round; 0 is no limit", min=0)
    value_coef: float = setting(0.5, "weight of the value loss, which is half the squared error", min=0)
    entropy_coef: float = setting(0.0, "weight of the entropy bonus", min=0)
    max_grad_norm: float = setting(0.5, "limit of the gradient's norm; 0 is none", min=0)
    max_kl: float = setting(0.0, "approximate KL at which a round's updates stop; 0 is never", min=0)
    decoupled: bool = setting(True, "clip around the policy at the round's start, not the one that acted")
    normalise_advantages: bool = setting(True, "standardise the advantages of each minibatch")
    normalise_observations: bool = setting(True, "standardise real observations by their running moments")
    normalise_returns: bool = setting(True, "learn values in units of the returns' running moments")
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", min=1, max=16_384)
    activation: Activation = setting("tanh", "activation of the hidden layers")
    shared: bool = setting(False, "let policy and value share all layers but their last")
    initial_std: float = setting(0.5, "first deviation of continuous actions, in half-ranges", above=0)
    critic_warmup: int = setting(0, "first steps, in which the values learn and the policy stays", min=0)

    name: ClassVar[str] = "ppo"
    defaults: ClassVar[Mapping[str, Any]] = {}
    metrics: ClassVar[Mapping[str, str]] = {
        "loss": "The whole loss",
        "policy_loss": "The clipped surrogate, negated",
        "value_loss": "Half the squared error of the values",
        "entropy": "The policy's entropy, in nats",
        "ratio": "The probability ratio that is clipped",
        "approx_kl": "Estimated KL divergence from the policy that the ratio is clipped around",
        "clip_fraction": "Share of ratios outside the clip range",
        "grad_norm": "The gradient's norm before clipping",
        "explained_variance": "Share of the returns' variance that the values explained before the round",
        "learning_rate": "Adam's step size",
        "clip_range": "The clip range",
    }

    def policy(self, task: Task) -> PolicySpec:
        return task.policy(self.hidden, self.activation, self.normalise_observations)

    def buffer(self, task: Task) -> RolloutSpec:
        return RolloutSpec(self.rollout_steps)

    def learner(self, task: Task, device: str) -> PPOLearner:
        return PPOLearner(self, task, torch.device(device))

    def loss(
        self, outputs: tuple[Tensor, ...], batch: Batch, clip: Tensor
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Everything is `[B]`. `weights` correct for lag, and are 1 without it (Hilton et al., 2021)."""
        (log_probs, entropy, values), mask = outputs, batch["mask"]
        advantages = (
            standardise(batch["advantages"], mask) if self.normalise_advantages else batch["advantages"]
        )
        log_ratio = log_probs - batch["log_probs"]
        ratio = log_ratio.exp()
        surrogate = torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)
        error = (batch["returns"] - values).square()
        if self.value_clip:
            held = batch["values"] + (values - batch["values"]).clamp(-self.value_clip, self.value_clip)
            error = torch.maximum(error, (batch["returns"] - held).square())
        terms = {
            "policy_loss": -batch["weights"] * surrogate,
            "value_loss": 0.5 * error,
            "entropy": entropy,
            "ratio": ratio,
            "approx_kl": ratio - 1 - log_ratio,
            "clip_fraction": ((ratio - 1).abs() > clip).float(),
        }
        means = {name: masked_mean(term, mask) for name, term in terms.items()}
        loss = (
            means["policy_loss"]
            + self.value_coef * means["value_loss"]
            - self.entropy_coef * means["entropy"]
        )
        return loss, {"loss": loss, **means}


class PPOLearner:
    def __init__(self, ppo: PPO, task: Task, device: torch.device) -> None:
        self.ppo, self.horizon, self.device, self.steps = ppo, task.horizon, device, 0
        self.generator = seeds.generator(task.seed, seeds.Stream.UPDATES)
        self.network = ActorCritic(ppo.policy(task), task, shared=ppo.shared, initial_std=ppo.initial_std)
        self.flat = Flat(self.network.to(device))
        self.observations = ObservationNormaliser(self.network.policy.inputs, task)
        self.returns, self.is_policy = Moments(1, device), self.flat.belongs_to(self.network.policy)

        rows = task.envs * ppo.rollout_steps
        self.size = math.ceil(rows / math.ceil(rows / ppo.minibatch_size))
        scalars = ("log_probs", "weights", "advantages", "values", "returns", "mask")
        self.engine = Engine(
            self.step,
            Adam.start(self.flat.read()),
            example(self.network.policy, task.spaces, self.size, scalars),
            scheduled=("learning_rate", "clip_range", "policy_rate"),
            task=task,
            planned_updates=task.steps * ppo.epochs // self.size,
        )
        self.compilation = self.engine.compilation

    def step(self, state: Adam, batch: Batch, now: dict[str, Tensor]) -> Result[Adam]:
        def loss(parameters: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            return self.ppo.loss(
                self.flat(parameters, batch["inputs"], batch["actions"]), batch, now["clip_range"]
            )

        gradients, metrics = gradient(loss, state.parameters)
        gradients, metrics["grad_norm"] = clip_norm(gradients, self.ppo.max_grad_norm)
        stop = metrics["approx_kl"] > self.ppo.max_kl if self.ppo.max_kl else None
        rate = now["learning_rate"]
        if self.ppo.critic_warmup:  # Adam goes on gauging the gradients, so the first step is no leap.
            rate = torch.where(self.is_policy, now["policy_rate"], rate)
        return Result(state.step(gradients, rate, epsilon=1e-5), metrics, stop=stop)

    def update(self, batch: Segment) -> Progress:
        rollout, now = Rollout(batch, self.device), self.schedules()
        if not len(rollout.transitions):
            return Progress(0, {})
        rates = now | {"policy_rate": now["learning_rate"] * (self.steps >= self.ppo.critic_warmup)}
        with self.observations.learning_from(rollout.observations, rollout.transitions):
            data = self.targets(rollout)
            for _ in range(self.ppo.epochs):
                self.engine.run(minibatches(data, rollout.transitions, self.size, self.generator), rates)
        self.flat.write(self.engine.state.parameters)
        self.steps += len(rollout.transitions)
        unexplained, total = (
            data[name][rollout.transitions].var(correction=0) for name in ("advantages", "returns")
        )
        explained, progress = torch.where(total > 0, 1 - unexplained / total, 0), self.engine.finish_round()
        return Progress(progress.updates, {**progress.metrics, **now, "explained_variance": float(explained)})

    def targets(self, rollout: Rollout) -> Batch:
        """What the loss needs for each row, under the weights at the round's start."""
        inputs = self.network.policy.inputs(rollout.observations)
        log_probs, values = self.network.assess(inputs, rollout.actions)
        values, final_values = rollout.split_values(values * self.returns.deviation + self.returns.mean)
        endings = rollout.terminated, rollout.truncated
        advantages = gae(rollout.rewards, values, final_values, *endings, self.ppo.gamma, self.ppo.gae_lambda)
        returns = (values[:-1] + advantages).flatten()
        if self.ppo.normalise_returns:
            self.returns.update(returns[rollout.transitions])
        anchor = log_probs if self.ppo.decoupled else rollout.log_probs
        return {
            "inputs": inputs,
            "actions": rollout.actions,
            "log_probs": anchor,
            "weights": (anchor - rollout.log_probs).exp(),
            "advantages": advantages.flatten() / self.returns.deviation,
            "values": (values[:-1].flatten() - self.returns.mean) / self.returns.deviation,
            "returns": (returns - self.returns.mean) / self.returns.deviation,
        }

    def schedules(self) -> dict[str, float]:
        ppo, progress = self.ppo, self.steps / self.horizon
        clip_progress = self.steps / (ppo.clip_horizon or self.horizon)
        return {
            "learning_rate": scheduled(
                ppo.learning_rate_schedule, ppo.learning_rate, ppo.learning_rate_floor, progress
            ),
            "clip_range": scheduled(ppo.clip_schedule, ppo.clip_range, ppo.clip_floor, clip_progress),
        }

    def weights(self) -> dict[str, Array]:
        return self.network.policy.arrays()
