"""Time one peer, in one set-up, on one workload. `speed.py` runs this in a process of its own."""

import json
import os
import sys
import time

from workloads import WORKLOADS, PPOWork

WARM_UP_SECONDS, TIMED_SECONDS = 1, 6
DQN_STRIDE = 128  # Steps of each environment between two bursts of updates, as in Callboard's preset.
RLLIB_STRIDE = 32  # A burst of the other length would take it ten seconds.

BASELINES = [{"threads": t, "subprocesses": s} for t, s in ((1, False), (2, False), (1, True))]
SETUPS = {
    "Stable-Baselines3": BASELINES,
    "SBX": BASELINES,
    "RLlib": [{"threads": 1, "runners": 0}, {"threads": 2, "runners": 0}, {"threads": 1, "runners": 2}],
}


class Clock:
    """Told the steps so far after each round of updates. Times whole rounds, once they are steady."""

    def __init__(self):
        self.ticks = []

    def tick(self, steps):
        self.ticks.append((time.time(), steps))

    def steady(self):
        return [tick for tick in self.ticks[1:] if tick[0] >= self.ticks[0][0] + WARM_UP_SECONDS]

    def done(self):
        steady = self.steady()
        return len(steady) > 2 and steady[-1][0] - steady[0][0] >= TIMED_SECONDS

    def result(self):
        (start, before), *_, (end, after) = self.steady()
        return {"rate": (after - before) / (end - start), "first_update": self.ticks[0][0]}


def baselines(library, work, clock, subprocesses):
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    env = make_vec_env(
        work.env,
        work.envs,
        vec_env_cls=SubprocVecEnv if subprocesses else DummyVecEnv,
        vec_env_kwargs={"start_method": "fork"} if subprocesses else None,
    )
    if isinstance(work, PPOWork):
        model = library.PPO(
            "MlpPolicy",
            env,
            n_steps=work.rollout_steps,
            batch_size=work.minibatch_size,
            n_epochs=work.epochs,
            policy_kwargs={"net_arch": [64, 64]},
            device="cpu",
        )
    else:
        model = library.DQN(
            "MlpPolicy",
            env,
            batch_size=work.batch_size,
            train_freq=DQN_STRIDE,
            gradient_steps=int(DQN_STRIDE * work.envs * work.updates_per_step),
            policy_kwargs={"net_arch": [256, 256]},
            device="cpu",
        )
    train = model.train

    def timed_train(*args, **options):
        train(*args, **options)
        clock.tick(model.num_timesteps)
        if clock.done():
            raise TimeoutError

    model.train = timed_train
    try:
        model.learn(10**9)
    except TimeoutError:
        env.close()


def rllib(work, clock, runners):
    from ray.rllib.algorithms.dqn import DQNConfig
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    from callboard.runtime.cluster import embedded

    if isinstance(work, PPOWork):
        config = PPOConfig().training(
            train_batch_size_per_learner=work.envs * work.rollout_steps,
            minibatch_size=work.minibatch_size,
            num_epochs=work.epochs,
            use_kl_loss=False,
        )
        model = DefaultModelConfig(fcnet_hiddens=[64, 64], vf_share_layers=False)
    else:
        config = DQNConfig().training(
            train_batch_size_per_learner=work.batch_size,
            training_intensity=work.batch_size * work.updates_per_step,
            num_steps_sampled_before_learning_starts=0,
            replay_buffer_config={"type": "EpisodeReplayBuffer"},
        )
        config.env_runners(rollout_fragment_length=RLLIB_STRIDE).reporting(
            min_sample_timesteps_per_iteration=0
        )
        model = DefaultModelConfig(fcnet_hiddens=[256, 256], head_fcnet_hiddens=[])
    config.environment(work.env).rl_module(model_config=model)
    config.env_runners(num_env_runners=runners, num_envs_per_env_runner=work.envs // max(runners, 1))
    with embedded(runners + 1):  # A default start of Ray would contact cloud metadata addresses.
        algorithm = config.build_algo()
        while not clock.done():
            clock.tick(algorithm.train()["num_env_steps_sampled_lifetime"])
        algorithm.stop()


def main(peer, workload, setup):
    work, clock, setup = WORKLOADS[workload].work, Clock(), json.loads(setup)
    threads = setup.pop("threads")
    os.environ["OMP_NUM_THREADS"] = os.environ["NPROC"] = str(threads)  # XLA sizes its pool by NPROC.
    if peer == "RLlib":
        rllib(work, clock, **setup)
    else:
        baselines(__import__("sbx" if peer == "SBX" else "stable_baselines3"), work, clock, **setup)
    print(json.dumps(clock.result()))


if __name__ == "__main__":
    main(*sys.argv[1:])
