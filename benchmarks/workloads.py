"""The work that Callboard and its peers are timed on. PPO has two networks of `hidden`, and DQN one."""

import dataclasses
from dataclasses import dataclass

import gymnasium
from gymnasium.spaces import Box, Dict, Discrete


@dataclass(frozen=True)
class PPOWork:
    env: str
    envs: int
    rollout_steps: int
    minibatch_size: int
    epochs: int
    hidden: tuple[int, ...] = (64, 64)
    shared: bool = False
    algorithm = "ppo"


@dataclass(frozen=True)
class DQNWork:
    env: str
    envs: int
    batch_size: int
    updates_per_step: float
    hidden: tuple[int, ...] = (256, 256)
    rollout_steps: int = 128  # Between two bursts of updates.
    capacity: int = 100_000
    n_step: int = 1
    algorithm = "ddqn"


@dataclass(frozen=True)
class REINFORCEWork:
    env: str
    envs: int
    hidden: tuple[int, ...]
    algorithm = "reinforce"


@dataclass(frozen=True)
class Workload:
    work: PPOWork | DQNWork | REINFORCEWork  # Its fields are Callboard's settings.
    peers: tuple[str, ...] = ("Stable-Baselines3", "SBX")  # Those that can do it.
    mark: float = 2.5  # The ratio to the fastest peer that Callboard must reach.
    variants: tuple[str, ...] = ()  # Flags for further Callboard rows, which have no mark.

    @property
    def is_costly(self):
        return self.work.env.startswith(("ALE/", "Humanoid"))

    def flags(self):
        words = [self.work.algorithm]
        for name, value in dataclasses.asdict(self.work).items():
            flag = name.replace("_", "-")
            if isinstance(value, bool):
                words.append(f"--{flag}" if value else f"--no-{flag}")
            else:
                words += [f"--{flag}", *map(str, value if isinstance(value, tuple) else [value])]
        return " ".join(words)


def nested(**options):
    """Acrobot, whose observation is cut into two real parts and a choice."""
    parts = Dict(angles=Box(-1, 1, (2, 2)), speeds=Box(-30, 30, (2,)), side=Discrete(2))
    return gymnasium.wrappers.TransformObservation(
        gymnasium.make("Acrobot-v1", **options),
        lambda seen: {"angles": seen[:4].reshape(2, 2), "speeds": seen[4:], "side": int(seen[1] > 0)},
        parts,
    )


class Masked(gymnasium.Wrapper):
    """The newest Taxi, with its mask where sb3-contrib looks for it."""

    def __init__(self):
        super().__init__(gymnasium.make(max(name for name in gymnasium.registry if name.startswith("Taxi-"))))

    def action_masks(self):
        return self.unwrapped.action_mask(self.unwrapped.s)


SB3 = ("Stable-Baselines3",)
ALL = (*SB3, "SBX", "RLlib", "RLlib APPO", "TorchRL", "Sample Factory")
HEADLINE = {
    "cartpole": Workload(PPOWork("CartPole-v1", 64, 64, 1024, 4), ALL, 3, ("--no-native",)),
    "cheetah": Workload(PPOWork("HalfCheetah-v5", 8, 256, 64, 10), ALL, 3),
    "lander": Workload(DQNWork("LunarLander-v3", 8, 128, 0.25), ALL[:3], variants=("--precision=float32",)),
    "pong": Workload(PPOWork("ALE/Pong-v5", 16, 64, 256, 4, (), shared=True), SB3),
}
WORKLOADS = HEADLINE | {
    "single": Workload(PPOWork("Pendulum-v1", 1, 2048, 64, 10)),
    "thousand": Workload(PPOWork("MountainCar-v0", 1024, 16, 4096, 2, (32,))),
    "wide": Workload(PPOWork("Hopper-v5", 16, 128, 512, 5, (512, 512))),
    "costly": Workload(PPOWork("Humanoid-v5", 12, 100, 300, 7, (400, 300))),
    "nested": Workload(PPOWork("workloads:nested", 20, 50, 250, 5, (96, 48)), SB3),
    "masked": Workload(PPOWork("workloads:Masked", 16, 128, 128, 4), SB3),
    "narrow": Workload(DQNWork("CartPole-v1", 1, 32, 1, (32, 32))),
    "deep": Workload(DQNWork("Acrobot-v1", 24, 500, 1 / 16, (300, 200, 100), 32)),
    "breakout": Workload(DQNWork("ALE/Breakout-v5", 8, 32, 0.25, (), 32), SB3),
    "episodes": Workload(REINFORCEWork("LunarLander-v3", 48, (100, 50)), ()),
}
