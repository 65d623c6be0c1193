"""The work that Callboard and its peers are timed on. PPO has two 64×64 networks, and DQN one of 256×256."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PPOWork:
    env: str
    envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int


@dataclass(frozen=True)
class DQNWork:
    env: str
    envs: int
    batch_size: int
    updates_per_step: float
    n_step: int = 1


@dataclass(frozen=True)
class Workload:
    algorithm: str
    work: PPOWork | DQNWork  # Its fields are Callboard's flags.
    steps: int  # For Callboard. Peers run for a fixed time.
    mark: float  # The ratio to the fastest peer that Callboard must reach.
    variants: tuple[str, ...] = ()  # Flags for further Callboard rows, which have no mark.


WORKLOADS = {
    "cartpole": Workload("ppo", PPOWork("CartPole-v1", 64, 64, 1024, 4), 1_500_000, 3, ("--no-native",)),
    "cheetah": Workload("ppo", PPOWork("HalfCheetah-v5", 8, 256, 64, 10), 200_000, 3),
    "lander": Workload(
        "ddqn",
        DQNWork("LunarLander-v3", 8, 128, 0.25),
        60_000,
        2.5,
        ("--precision=float32",),
    ),
}
