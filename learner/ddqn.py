"""Double DQN (van Hasselt et al., 2016), with the replay of Ape-X (Horgan et al., 2018)."""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from callboard.core.distributions import EpsilonGreedy
from callboard.core.errors import InputError
from callboard.core.experiment import Task
from callboard.core.interfaces import Progress
from callboard.core.messages import Priorities, Transitions
from callboard.core.networks import PolicyNetwork
from callboard.core.settings import setting, settings
from callboard.core.spaces import Array
from callboard.core.specs import Activation, PolicySpec, ReplaySpec
from callboard.learner.batches import Batch, example, in_batches, tensors
from callboard.learner.engine import Engine, Result
from callboard.learner.initial import start_from
from callboard.learner.normalisers import ObservationNormaliser
from callboard.learner.pieces import Adam, Flat, clip_norm, clip_value, gradient, polyak
from callboard.learner.schedules import Schedule, scheduled

LEAST_PRIORITY = 1e-3  # Added to each error, so that no transition is shut out for good.


@settings
class DDQN:
    """Double DQN on a replay service, for discrete actions."""

    rollout_steps: int = setting(32, "steps of each environment in a round", min=1, max=1_000_000)
    batch_size: int = setting(128, "transitions in an update", min=1, max=1_000_000)
    updates_per_step: float = setting(0.25, "updates for each step after the warm-up", above=0, max=1_000)
    capacity: int = setting(200_000, "transitions that replay holds", min=1, max=10**15)
    warmup: int | None = setting(
        None, "steps before the first update (default: 1,000, or a tenth of a short run)", min=0, max=10**15
    )
    shards: int = setting(1, "processes that share the replay", min=1, max=1_024)
    gamma: float = setting(0.99, "discount", min=0, max=1)
    n_step: int = setting(3, "most rewards in a target before it bootstraps", min=1, max=1_000)
    prioritised: bool = setting(False, "sample transitions by their last error")
    alpha: float = setting(0.6, "exponent of the priorities", min=0, max=1)
    beta: float = setting(0.4, "first exponent of the importance weights; it rises to 1", min=0, max=1)
    learning_rate: float = setting(5e-4, "Adam's step size at the start", above=0)
    learning_rate_schedule: Schedule = setting("linear", "how the step size falls over the horizon")
    learning_rate_floor: float = setting(0.01, "its share that is left at the end", above=0, max=1)
    target_period: int = setting(250, "updates between two moves of the target network", min=1, max=10**9)
    tau: float = setting(1.0, "share of the way that the target moves; 1 is a hard copy", above=0, max=1)
    epsilon: float = setting(1.0, "chance of a random action at the start", min=0, max=1)
    epsilon_schedule: Schedule = setting("linear", "how that chance falls")
    epsilon_floor: float = setting(0.03, "its share that is left at the end", min=0, max=1)
    epsilon_span: float = setting(0.2, "share of the horizon over which it falls", above=0, max=1)
    epsilon_ladder: float = setting(0.0, "environment i of n uses ε^(1 + ladder · i / (n − 1))", min=0)
    max_grad_norm: float = setting(10.0, "limit of the gradient's norm; 0 is none", min=0)
    max_grad_value: float = setting(0.0, "limit of each of the gradient's components; 0 is none", min=0)
    dueling: bool = setting(True, "split Q into a state's value and each action's advantage")
    normalise_observations: bool = setting(True, "standardise real observations by their running moments")
    hidden: tuple[int, ...] = setting((256, 256), "widths of the hidden layers", min=1, max=16_384)
    activation: Activation = setting("relu", "activation of the hidden layers")

    name: ClassVar[str] = "ddqn"
    defaults: ClassVar[Mapping[str, Any]] = {"precision": "mixed"}
    metrics: ClassVar[Mapping[str, str]] = {
        "loss": "The Huber loss, with importance weights",
        "grad_norm": "The gradient's norm before clipping",
        "q_mean": "Mean Q-value of the actions taken",
        "q_std": "Their population deviation within a batch",
        "learning_rate": "Adam's step size",
        "epsilon": "Chance of a random action, in the first environment",
        "beta": "Exponent of the importance weights",
    }

    def policy(self, task: Task) -> PolicySpec:
        if task.spaces.action.kind != "choice":
            raise InputError("ddqn needs discrete actions, and this environment's are continuous. Try ppo.")
        head = "dueling" if self.dueling else "q"
        return task.policy(self.hidden, self.activation, self.normalise_observations, head=head)

    def buffer(self, task: Task) -> ReplaySpec:
        return ReplaySpec(
            steps=self.rollout_steps,
            capacity=self.capacity,
            warmup=min(1_000, task.horizon // 10, self.capacity) if self.warmup is None else self.warmup,
            batch_size=self.batch_size,
            updates_per_step=self.updates_per_step,
            gamma=self.gamma,
            n_step=self.n_step,
            priority_exponent=self.alpha if self.prioritised else 0.0,
            shards=self.shards,
        )

    def learner(self, task: Task, device: str) -> DDQNLearner:
        return DDQNLearner(self, task, torch.device(device))


def double_target(
    q: EpsilonGreedy, rewards: Tensor, discounts: Tensor, online: Tensor, target: Tensor
) -> Tensor:
    """The online network picks the next action, and the target network values it. Q-values are `[B, width]`.

    A terminal state may have no valid action, so its value is selected away rather than multiplied by 0.
    """
    return rewards + torch.where(discounts > 0, discounts * q.value(target, q.mode(online)), 0)


class State(NamedTuple):
    online: Adam
    target: Tensor
    updates: Tensor  # A whole number. Adam's own count is a float, and stops at 2²⁴.


class DDQNLearner:
    def __init__(self, ddqn: DDQN, task: Task, device: torch.device) -> None:
        self.ddqn, self.horizon, self.device = ddqn, task.horizon, device
        self.network = PolicyNetwork(ddqn.policy(task), task.seed).to(device)
        start_from(self.network, task)
        self.flat, self.q = Flat(self.network), cast(EpsilonGreedy, self.network.distribution)
        self.q.epsilon.fill_(ddqn.epsilon)
        self.q.ladder.fill_(ddqn.epsilon_ladder)
        self.observations = ObservationNormaliser(self.network.inputs, task)
        batch = example(self.network, task.spaces, ddqn.batch_size, ("rewards", "discounts", "weights"))
        self.engine = Engine(
            self.step,
            State(Adam.start(self.flat.read()), self.flat.read(), torch.tensor(0, device=device)),
            batch | {"next_inputs": batch["inputs"] if ddqn.gamma else []},
            scheduled=("learning_rate",),
            task=task,
            planned_updates=int(task.steps * ddqn.updates_per_step),
        )
        self.compilation = self.engine.compilation

    def step(self, state: State, batch: Batch, now: dict[str, Tensor]) -> Result[State]:
        ddqn, targets = self.ddqn, batch["rewards"]
        if ddqn.gamma:
            following = (
                self.flat(each, batch["next_inputs"]) for each in (state.online.parameters, state.target)
            )
            targets = double_target(self.q, batch["rewards"], batch["discounts"], *following)

        def loss(parameters: Tensor) -> tuple[Tensor, tuple[Tensor, Tensor]]:
            taken = self.q.value(self.flat(parameters, batch["inputs"]), batch["actions"])
            mean = (batch["weights"] * huber_loss(taken, targets, reduction="none")).mean()
            return mean, (mean, taken)

        gradients, (mean, taken) = gradient(loss, state.online.parameters)
        gradients, norm = clip_norm(gradients, ddqn.max_grad_norm)
        online = state.online.step(clip_value(gradients, ddqn.max_grad_value), now["learning_rate"])
        is_due = (state.updates + 1) % ddqn.target_period == 0
        target = torch.where(is_due, polyak(state.target, online.parameters, ddqn.tau), state.target)
        metrics = {"loss": mean, "grad_norm": norm, "q_mean": taken.mean(), "q_std": taken.std(correction=0)}
        return Result(State(online, target, state.updates + 1), metrics, {"errors": (targets - taken).abs()})

    def update(self, batch: Transitions) -> Progress:
        now = self.schedules(batch.steps / self.horizon)
        self.q.epsilon.fill_(now["epsilon"])
        if not len(batch.ids):
            return Progress(0, now)
        weights = (batch.probabilities.min() / batch.probabilities) ** now["beta"]
        observations = tensors(batch.observations, self.device)
        with self.observations.learning_from(observations):
            columns = {"actions": batch.actions, "rewards": batch.rewards, "discounts": batch.discounts}
            data = tensors(columns | {"weights": weights.astype("float32")}, self.device)
            data["inputs"] = self.network.inputs(observations)
            data["next_inputs"] = self.network.inputs(tensors(batch.next_observations, self.device))
            errors = self.engine.run(in_batches(data, self.ddqn.batch_size), now)["errors"]
        self.flat.write(self.engine.state.online.parameters)
        progress = self.engine.finish_round()
        priorities = Priorities(batch.ids, errors.flatten().cpu().numpy() + LEAST_PRIORITY)
        return Progress(
            progress.updates, progress.metrics | now, priorities if self.ddqn.prioritised else None
        )

    def schedules(self, progress: float) -> dict[str, float]:
        ddqn = self.ddqn
        rate = ddqn.learning_rate_schedule, ddqn.learning_rate, ddqn.learning_rate_floor
        epsilon = ddqn.epsilon_schedule, ddqn.epsilon, ddqn.epsilon_floor
        return {
            "learning_rate": scheduled(*rate, progress),
            "epsilon": scheduled(*epsilon, progress / ddqn.epsilon_span),
            "beta": ddqn.beta + (1 - ddqn.beta) * min(progress, 1),
        }

    def weights(self) -> dict[str, Array]:
        return self.network.arrays()
