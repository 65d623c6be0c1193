"""Advantage actor-critic (Mnih et al., 2016), as an algorithm from outside the package.

cd examples && callboard train a2c:A2C --env CartPole-v1 --steps 300_000 --entropy-coef 0.001
"""

from typing import ClassVar

import torch

from callboard import kit


@kit.settings
class A2C:
    """Advantage actor-critic: one update for each round."""

    rollout_steps: int = kit.setting(8, "steps of each environment in a round", min=1)
    gamma: float = kit.setting(0.99, "discount", min=0, max=1)
    learning_rate: float = kit.setting(2e-3, "Adam's step size", above=0)
    entropy_coef: float = kit.setting(0.0, "weight of the entropy bonus", min=0)
    hidden: tuple[int, ...] = kit.setting((64, 64), "widths of the hidden layers", min=1)

    name: ClassVar = "a2c"
    defaults: ClassVar = {"lag": 0}
    metrics: ClassVar = {"value_loss": "Half the squared error of the values", "entropy": "In nats"}

    def policy(self, task):
        return task.policy(self.hidden, "tanh", normalise=True)

    def buffer(self, task):
        return kit.RolloutSpec(self.rollout_steps)

    def learner(self, task, device):
        return A2CLearner(self, task, torch.device(device))


class A2CLearner:
    def __init__(self, a2c, task, device):
        self.a2c, self.device = a2c, device
        self.network = kit.ActorCritic(a2c.policy(task), task).to(device)
        self.flat = kit.Flat(self.network)
        self.normaliser = kit.ObservationNormaliser(self.network.policy.inputs, task)
        self.rows = task.envs * a2c.rollout_steps
        self.engine = kit.Engine(
            self.step,
            kit.Adam.start(self.flat.read()),
            kit.example(self.network.policy, task.spaces, self.rows, ("advantages", "returns", "mask")),
            scheduled=("rate",),
            task=task,
            planned_updates=task.steps // self.rows,
        )
        self.compilation = self.engine.compilation

    def step(self, adam, batch, now):
        """A pure function of fixed shapes, which the engine compiles whole."""

        def loss(parameters):
            log_probs, entropies, values = self.flat(parameters, batch["inputs"], batch["actions"])
            gain = kit.masked_mean(
                log_probs * kit.standardise(batch["advantages"], batch["mask"]), batch["mask"]
            )
            value_loss = kit.masked_mean((batch["returns"] - values).square() / 2, batch["mask"])
            entropy = kit.masked_mean(entropies, batch["mask"])
            metrics = {"value_loss": value_loss, "entropy": entropy}
            return value_loss - gain - self.a2c.entropy_coef * entropy, metrics

        gradients, metrics = kit.gradient(loss, adam.parameters)
        return kit.Result(adam.step(gradients, now["rate"]), metrics)

    def update(self, segment):
        rollout = kit.Rollout(segment, self.device)
        with self.normaliser.learning_from(rollout.observations, rollout.transitions):
            inputs = self.network.policy.inputs(rollout.observations)
            values, finals = rollout.split_values(self.network.assess(inputs, rollout.actions)[1])
            endings = rollout.terminated, rollout.truncated
            advantages = kit.gae(rollout.rewards, values, finals, *endings, self.a2c.gamma, 1)
            batch = {
                "inputs": [leaf[: self.rows] for leaf in inputs],
                "actions": rollout.actions,
                "advantages": advantages.flatten(),
                "returns": (values[:-1] + advantages).flatten(),
                "mask": kit.tensors(segment.valid, self.device).flatten().float(),
            }
            self.engine.run(kit.in_batches(batch, self.rows), {"rate": self.a2c.learning_rate})
        self.flat.write(self.engine.state.parameters)
        return self.engine.finish_round()

    def weights(self):
        return self.network.policy.arrays()
