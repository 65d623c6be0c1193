"""Time one peer, in one set-up, on one workload. `speed.py` runs this in a process of its own."""

import functools
import importlib
import json
import os
import sys
import time

import gymnasium
import psutil
import workloads
from workloads import WORKLOADS, PPOWork

WARM_UP_SECONDS = 1
RLLIB_STRIDE = 32  # Steps between its bursts of DQN updates. A longer burst would take it ten seconds.

BASELINES = [{"threads": 1}, {"threads": 2}, {"threads": 2, "subprocesses": True}]
SETUPS = {
    "Stable-Baselines3": BASELINES,
    "SBX": BASELINES,
    "RLlib": [{"threads": 1, "runners": 0}, {"threads": 1, "runners": 2}],
    "RLlib APPO": [{"threads": 1, "runners": 1}, {"threads": 1, "runners": 2}],
    "TorchRL": [{"threads": 1}, {"threads": 1, "compiled": True}],
    "Sample Factory": [{"threads": 1, "workers": 0}, {"threads": 1, "workers": 1}],
}


class Clock:
    """Told the steps so far after each round of updates. Times whole rounds, once they are steady."""

    def __init__(self, seconds):
        self.seconds, self.ticks = seconds, []

    def tick(self, steps):
        """Gives whether it has seen enough."""
        self.ticks.append((time.time(), steps))
        steady = self.steady()
        return len(steady) > 1 and steady[-1][0] - steady[0][0] >= self.seconds

    def steady(self):
        return [tick for tick in self.ticks[1:] if tick[0] >= self.ticks[0][0] + WARM_UP_SECONDS]

    def result(self):
        (start, before), *_, (end, after) = self.steady()
        return {"rate": (after - before) / (end - start), "first_update": self.ticks[0][0]}


def make(name):
    if name.startswith("workloads:"):
        return getattr(workloads, name.partition(":")[2])()
    if name.startswith("ALE/"):
        frames = gymnasium.wrappers.AtariPreprocessing(gymnasium.make(f"ale_py:{name}", frameskip=1))
        return gymnasium.wrappers.FrameStackObservation(frames, 4)
    return gymnasium.make(name, disable_env_checker=True)


def baselines(package, work, clock, subprocesses=False):
    from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv

    makers, library = [functools.partial(make, work.env)] * work.envs, importlib.import_module(package)
    env = SubprocVecEnv(makers, "fork") if subprocesses else DummyVecEnv(makers)
    is_nested = isinstance(env.observation_space, gymnasium.spaces.Dict)
    policy = "CnnPolicy" if "ALE/" in work.env else "MultiInputPolicy" if is_nested else "MlpPolicy"
    if isinstance(work, PPOWork):
        cls = importlib.import_module("sb3_contrib").MaskablePPO if "Masked" in work.env else library.PPO
        settings = {"n_steps": work.rollout_steps, "batch_size": work.minibatch_size, "n_epochs": work.epochs}
    else:
        cls, updates = library.DQN, int(work.rollout_steps * work.envs * work.updates_per_step)
        settings = {"batch_size": work.batch_size, "buffer_size": work.capacity}
        settings |= {"train_freq": work.rollout_steps, "gradient_steps": updates}
        settings["exploration_initial_eps"] = 0.05  # Its final value. At 1 it would never call its network.
    model = cls(policy, env, **settings, policy_kwargs={"net_arch": list(work.hidden)}, device="cpu")

    def timed_train(*args, train=model.train, **options):
        train(*args, **options)
        if clock.tick(model.num_timesteps):
            raise TimeoutError

    model.train = timed_train
    try:
        model.learn(10**9)
    except TimeoutError:
        env.close()


def rllib(work, clock, runners, is_asynchronous=False):
    from ray.rllib.algorithms import APPOConfig, DQNConfig, PPOConfig
    from ray.rllib.core.rl_module.default_model_config import DefaultModelConfig

    from callboard.runtime.cluster import embedded

    counter = "num_env_steps_sampled_lifetime"
    model = DefaultModelConfig(fcnet_hiddens=list(work.hidden), head_fcnet_hiddens=[], vf_share_layers=False)
    if is_asynchronous:  # It takes each batch from a ring, as often as PPO has epochs.
        config = APPOConfig().training(
            train_batch_size_per_learner=work.minibatch_size,
            circular_buffer_iterations_per_batch=work.epochs,
        )
        length = max(work.minibatch_size * runners // work.envs, 8)
        config.env_runners(rollout_fragment_length=length).reporting(min_time_s_per_iteration=1)
    elif isinstance(work, PPOWork):
        config = PPOConfig().training(
            train_batch_size_per_learner=work.envs * work.rollout_steps,
            minibatch_size=work.minibatch_size,
            num_epochs=work.epochs,
            use_kl_loss=False,
        )
    else:
        config = DQNConfig().training(
            train_batch_size_per_learner=work.batch_size,
            training_intensity=work.batch_size * work.updates_per_step,
            num_steps_sampled_before_learning_starts=0,
            replay_buffer_config={"type": "EpisodeReplayBuffer"},
        )
        config.env_runners(rollout_fragment_length=RLLIB_STRIDE)
        config.reporting(min_sample_timesteps_per_iteration=0)
    config.environment(work.env).rl_module(model_config=model)
    config.env_runners(num_env_runners=runners, num_envs_per_env_runner=work.envs // max(runners, 1))

    def steps(result):
        """APPO drops what its learner has no time for, so its steps are counted from its updates."""
        if not is_asynchronous:
            return result[counter]
        trained = result.get("learners", {}).get("default_policy", {})
        return trained.get("num_module_steps_trained_lifetime", 0) / work.epochs

    with embedded(runners + 1, agents=True):  # A default start of Ray would contact cloud metadata addresses.
        algorithm = config.build_algo()
        while not ((done := steps(algorithm.train())) and clock.tick(done)):
            pass
        algorithm.stop()


def torch_rl(work, clock, compiled=False):
    import torch
    from plain import mlp
    from tensordict.nn import AddStateIndependentNormalScale, TensorDictModule
    from torchrl import collectors, envs, modules, objectives

    vector = gymnasium.make_vec(work.env, work.envs, "sync", {"autoreset_mode": "SameStep"})
    env = envs.GymWrapper(vector, categorical_action_encoding=True)
    env = envs.TransformedEnv(env, envs.DoubleToFloat())
    widths, space = [env.observation_spec["observation"].shape[-1], *work.hidden], make(work.env).action_space
    if isinstance(space, gymnasium.spaces.Discrete):
        network, keys, kind = (
            mlp([*widths, space.n], torch.nn.Tanh),
            ["logits"],
            torch.distributions.Categorical,
        )
    else:
        network = mlp([*widths, *space.shape], torch.nn.Tanh)
        network.append(AddStateIndependentNormalScale(*space.shape))
        keys, kind = ["loc", "scale"], modules.IndependentNormal
    module = TensorDictModule(network, ["observation"], keys)
    actor = modules.ProbabilisticActor(module, keys, distribution_class=kind, return_log_prob=True)
    critic = modules.ValueOperator(mlp([*widths, 1], torch.nn.Tanh), ["observation"])
    loss = objectives.ClipPPOLoss(actor, critic, normalize_advantage=True)
    advantages = objectives.value.GAE(gamma=0.99, lmbda=0.95, value_network=critic)
    optimiser, rows = torch.optim.Adam(loss.parameters(), 3e-4, fused=True), work.envs * work.rollout_steps
    losses = torch.compile(loss) if compiled else loss
    for rounds, data in enumerate(collectors.Collector(env, actor, frames_per_batch=rows), 1):
        with torch.no_grad():
            data = advantages(data).exclude("next", "collector").reshape(-1)
        for _ in range(work.epochs):
            for batch in data[torch.randperm(rows)].split(work.minibatch_size):
                terms = losses(batch)
                optimiser.zero_grad()
                (terms["loss_objective"] + terms["loss_critic"] + terms["loss_entropy"]).backward()
                torch.nn.utils.clip_grad_norm_(loss.parameters(), 0.5)
                optimiser.step()
        if clock.tick(rounds * rows):
            return


class Agents(gymnasium.Env):
    """Many environments as one with many agents, which is Sample Factory's fastest form."""

    def __init__(self, count, name, *_, **__):
        self.vector = gymnasium.vector.make(
            name.replace("-v5", "-v4"), count, False
        )  # Its Gymnasium has no v5.
        self.observation_space = self.vector.single_observation_space
        self.action_space = self.vector.single_action_space
        self.num_agents, self.is_multiagent = count, True

    def reset(self, **_):
        return self.vector.reset()[0].astype("float32"), {}

    def step(self, actions):
        observations, *rest, _ = self.vector.step(actions)
        return observations.astype("float32"), *rest, {}


def sample_factory(work, clock, workers):
    from sample_factory.algo.runners.runner import AlgoObserver
    from sample_factory.cfg.arguments import parse_full_cfg, parse_sf_args
    from sample_factory.envs.env_utils import register_env
    from sample_factory.train import make_runner

    class Watcher(AlgoObserver):
        def on_training_step(self, runner, _):
            if clock.tick(runner.env_steps[0]):
                print(json.dumps(clock.result()), flush=True)
                for child in psutil.Process().children(recursive=True):  # Its orderly stop can hang.
                    child.kill()
                os._exit(0)

    batch = max(work.minibatch_size, work.rollout_steps)  # It takes none that is smaller than a rollout.
    words = f"""--env {work.env} --device cpu --use_rnn False --actor_critic_share_weights False
        --encoder_mlp_layers {" ".join(map(str, work.hidden))} --nonlinearity tanh
        --serial_mode {not workers} --async_rl {bool(workers)} --num_workers 1
        --worker_num_splits 1 --num_envs_per_worker 1 --batched_sampling True
        --rollout {work.rollout_steps}
        --batch_size {batch} --num_epochs {work.epochs}
        --num_batches_per_epoch {work.envs * work.rollout_steps // batch}
        --decorrelate_envs_on_one_worker False --decorrelate_experience_max_seconds 0""".split()
    register_env(work.env, functools.partial(Agents, work.envs))
    _, runner = make_runner(parse_full_cfg(parse_sf_args(words)[0], words))
    runner.register_observer(Watcher())
    runner.init()
    runner.run()


PEERS = {
    "Stable-Baselines3": functools.partial(baselines, "stable_baselines3"),
    "SBX": functools.partial(baselines, "sbx"),
    "RLlib": rllib,
    "RLlib APPO": functools.partial(rllib, is_asynchronous=True),
    "TorchRL": torch_rl,
    "Sample Factory": sample_factory,
}


def main(peer, workload, setup, seconds):
    clock, setup = Clock(float(seconds)), json.loads(setup)
    os.environ["OMP_NUM_THREADS"] = os.environ["NPROC"] = str(setup.pop("threads"))  # XLA reads NPROC.
    PEERS[peer](WORKLOADS[workload].work, clock, **setup)
    print(json.dumps(clock.result()))


if __name__ == "__main__":
    main(*sys.argv[1:])
