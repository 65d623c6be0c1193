"""REINFORCE (Williams, 1992), on whole episodes."""

from collections.abc import Mapping
from typing import Any, ClassVar, Literal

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
from callboard.learner.pieces import Adam, Flat, clip_norm, gradient, masked_mean
from callboard.learner.returns import gae
from callboard.learner.schedules import Schedule, scheduled


@settings
class REINFORCE:
    """The Monte Carlo policy gradient, for discrete and continuous actions."""

    max_episode_steps: int = setting(10_000, "an episode that outgrows this ends the run", min=1, max=10**7)
    minibatch_size: int = setting(
        256, "most transitions in an update; each is used once", min=1, max=1_000_000
    )
    gamma: float = setting(0.99, "discount", min=0, max=1)
    baseline: Literal["learned", "mean", "none"] = setting("learned", "what is taken off the returns")
    normalise_returns: bool = setting(True, "divide the returns, less the baseline, by their deviation")
    learning_rate: float = setting(1e-3, "Adam's step size at the start", above=0)
    learning_rate_schedule: Schedule = setting("linear", "how the step size falls over the horizon")
    learning_rate_floor: float = setting(0.01, "its share that is left at the end", above=0, max=1)
    value_coef: float = setting(0.5, "weight of the learned baseline's loss", min=0)
    entropy_coef: float = setting(0.0, "weight of the entropy bonus", min=0)
    max_grad_norm: float = setting(0.5, "limit of the gradient's norm; 0 is none", min=0)
    max_kl: float = setting(
        0.02, "KL from the acting policy at which a round's updates stop; 0 is never", min=0
    )
    normalise_observations: bool = setting(True, "standardise real observations by their running moments")
    hidden: tuple[int, ...] = setting((64, 64), "widths of the hidden layers", min=1, max=16_384)
    activation: Activation = setting("tanh", "activation of the hidden layers")
    initial_std: float = setting(0.5, "first deviation of continuous actions, in half-ranges", above=0)

    name: ClassVar[str] = "reinforce"
    defaults: ClassVar[Mapping[str, Any]] = {"lag": 0}
    metrics: ClassVar[Mapping[str, str]] = {
        "loss": "The whole loss",
        "policy_loss": "Log-probability times return, less the baseline, negated",
        "value_loss": "Half the squared error of the learned baseline",
        "entropy": "The policy's entropy, in nats",
        "kl": "Half the squared difference in log-probability from the acting policy",
        "grad_norm": "The gradient's norm before clipping",
        "learning_rate": "Adam's step size",
    }

    def policy(self, task: Task) -> PolicySpec:
        return task.policy(self.hidden, self.activation, self.normalise_observations)

    def buffer(self, task: Task) -> RolloutSpec:
        return RolloutSpec(self.max_episode_steps, whole_episodes=True)

    def learner(self, task: Task, device: str) -> REINFORCELearner:
        return REINFORCELearner(self, task, torch.device(device))

    def loss(self, outputs: tuple[Tensor, ...], batch: Batch) -> tuple[Tensor, dict[str, Tensor]]:
        """Everything is `[B]`."""
        log_probs, entropy, values = outputs
        terms = {
            "policy_loss": -log_probs * batch["advantages"],
            "entropy": entropy,
            "kl": 0.5 * (log_probs - batch["log_probs"]).square(),
        }
        if self.baseline == "learned":
            terms["value_loss"] = 0.5 * (batch["returns"] - values).square()
        means = {name: masked_mean(term, batch["mask"]) for name, term in terms.items()}
        loss = means["policy_loss"] - self.entropy_coef * means["entropy"]
        loss = loss + self.value_coef * means.get("value_loss", 0)
        return loss, {"loss": loss, **means}


class REINFORCELearner:
    def __init__(self, reinforce: REINFORCE, task: Task, device: torch.device) -> None:
        self.reinforce, self.horizon, self.device, self.steps = reinforce, task.horizon, device, 0
        self.generator = seeds.generator(task.seed, seeds.Stream.UPDATES)
        self.network = ActorCritic(
            reinforce.policy(task),
            task,
            shared=reinforce.baseline != "learned",  # An unused value then costs next to nothing.
            initial_std=reinforce.initial_std,
        )
        self.flat = Flat(self.network.to(device))
        self.observations = ObservationNormaliser(self.network.policy.inputs, task)
        self.returns = Moments(1, device)  # The units of the learned baseline.
        scalars = ("log_probs", "advantages", "returns", "mask")
        self.engine = Engine(
            self.step,
            Adam.start(self.flat.read()),
            example(self.network.policy, task.spaces, reinforce.minibatch_size, scalars),
            scheduled=("learning_rate",),
            task=task,
            planned_updates=task.steps // reinforce.minibatch_size,
        )
        self.compilation = self.engine.compilation

    def step(self, state: Adam, batch: Batch, now: dict[str, Tensor]) -> Result[Adam]:
        def loss(parameters: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
            return self.reinforce.loss(self.flat(parameters, batch["inputs"], batch["actions"]), batch)

        gradients, metrics = gradient(loss, state.parameters)
        gradients, metrics["grad_norm"] = clip_norm(gradients, self.reinforce.max_grad_norm)
        stop = metrics["kl"] > self.reinforce.max_kl if self.reinforce.max_kl else None
        return Result(state.step(gradients, now["learning_rate"], epsilon=1e-5), metrics, stop=stop)

    def update(self, batch: Segment) -> Progress:
        reinforce, rollout = self.reinforce, Rollout(batch, self.device)
        schedule = reinforce.learning_rate_schedule, reinforce.learning_rate, reinforce.learning_rate_floor
        now = {"learning_rate": scheduled(*schedule, self.steps / self.horizon)}
        with self.observations.learning_from(rollout.observations, rollout.transitions):
            data = self.targets(rollout)
            self.engine.run(
                minibatches(data, rollout.transitions, reinforce.minibatch_size, self.generator), now
            )
        self.flat.write(self.engine.state.parameters)
        self.steps += len(rollout.transitions)
        progress = self.engine.finish_round()
        return Progress(progress.updates, progress.metrics | now)

    def targets(self, rollout: Rollout) -> Batch:
        """Without a learned baseline the values are zero, and so a truncation ends the return."""
        inputs, real = self.network.policy.inputs(rollout.observations), rollout.transitions
        values = rollout.rewards.new_zeros(len(inputs[0]))
        if self.reinforce.baseline == "learned":
            values = (
                self.network.assess(inputs, rollout.actions)[1] * self.returns.deviation + self.returns.mean
            )
        values, final_values = rollout.split_values(values)
        endings = rollout.terminated, rollout.truncated
        advantages = gae(rollout.rewards, values, final_values, *endings, self.reinforce.gamma, 1).flatten()
        returns = values[:-1].flatten() + advantages
        self.returns.update(returns[real])
        if self.reinforce.baseline == "mean":
            advantages = advantages - advantages[real].mean()
        if self.reinforce.normalise_returns:
            deviation = advantages[real].std(correction=0)
            advantages = advantages / torch.where(deviation > 1e-6, deviation, 1)
        return {
            "inputs": inputs,
            "actions": rollout.actions,
            "log_probs": rollout.log_probs,
            "advantages": advantages,
            "returns": (returns - self.returns.mean) / self.returns.deviation,
        }

    def weights(self) -> dict[str, Array]:
        return self.network.policy.arrays()
