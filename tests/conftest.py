import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import callboard

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)
# The code between the compiled kernels is built in half the time, and kept apart from that of real runs.
os.environ["AOT_INDUCTOR_COMPILE_WRAPPER_OPT_LEVEL"] = "O0"
os.environ["XDG_CACHE_HOME"] = str(Path(__file__).parents[1] / "build/cache")
os.environ["PYTHONPATH"] = os.pathsep.join(
    filter(
        None,
        [str(Path(__file__).parent), str(Path(__file__).parents[1] / "benchmarks"), os.getenv("PYTHONPATH")],
    )
)

SMALL = {
    "ppo": {"rollout_steps": 16, "epochs": 2},
    "gan-bc": {"updates": 5, "batch_size": 32, "hidden": [32, 32], "eval_episodes": 3},
    "ddqn": {"rollout_steps": 16, "hidden": [32], "batch_size": 32, "warmup": 32, "target_period": 20},
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("no CUDA device")


@pytest.fixture
def here(tmp_path, monkeypatch):
    """An empty current folder."""
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.fixture
def train(here):
    """`callboard.train`, small and in this process unless told otherwise."""

    def train(env="CartPole-v1", algorithm="ppo", **settings):
        small = ({} if algorithm == "gan-bc" else {"steps": 256, "envs": 4}) | SMALL.get(algorithm, {})
        local = {"actors": 0, "device": "cpu", "quiet": True, "native": True}
        return callboard.train(algorithm, env, **small | local | settings)

    return train
