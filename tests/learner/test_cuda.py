"""Whole runs on a GPU, and on a CPU all that surrounds them."""

import subprocess
import sys
import threading

import numpy as np
import pytest
import torch
from scripted import rounds, source_and_task

import callboard
from callboard import PPO, RunError, config, watching
from callboard.core import wire
from callboard.learner import cuda, engine
from callboard.runtime import feed
from callboard.runtime.buffer_process import Served
from callboard.runtime.learner_process import LearnerProcess

SEEN = np.random.default_rng(0).uniform(-1, 1, (500, 3)).astype(np.float32)
DATASET = [{"observations": SEEN, "actions": SEEN[:, :1] - SEEN[:, 2:]}]
RUNS = {
    "ppo": {"env": "Pendulum-v1", "steps": 320, "minibatch_size": 24},
    "pixels": {"env": "scripted:Shades", "steps": 192, "minibatch_size": 32, "precision": "float32"},
    "reinforce": {"algorithm": "reinforce", "steps": 400, "minibatch_size": 32},
    "ddqn": {"algorithm": "ddqn", "steps": 256, "prioritised": True, "precision": "float32"},
    "gan-bc": {
        "algorithm": "gan-bc",
        "env": None,
        "dataset": DATASET,
        "updates": 230,
        "learning_rate": 1e-5,
        "learning_rate_schedule": "linear",
        "precision": "float32",
    },
}


def length(settings):
    return "updates" if "dataset" in settings else "steps"


def assert_near(first, second):
    """Adam moves a weight by its step size, however small the gradient whose rounding differs."""
    for name, array in first.policy.arrays.items():
        assert np.abs(array - second.policy.arrays[name]).mean() < 2e-5, name


def one_by_one(update, own, batch):
    def run(leaves):
        outputs = [update([*own, *(leaf.clone() for leaf in each)]) for each in zip(*leaves, strict=True)]
        return [torch.stack(each) for each in zip(*outputs, strict=True)]

    return run


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_graph_compiled_and_eager_agree_under_a_moving_schedule(train, monkeypatch, name):
    graph = train(**RUNS[name], device="cuda", compile=True)
    monkeypatch.setattr(cuda, "Graph", one_by_one)
    compiled = train(**RUNS[name], device="cuda", compile=True)
    assert graph.summary["compiled"] and graph.summary["device"] == "cuda"
    assert compiled.policy.sha256 == graph.policy.sha256
    assert_near(graph, train(**RUNS[name], device="cuda", compile=False))
    assert_near(graph, train(**RUNS[name], device="cpu", compile=False))
    with pytest.raises(AssertionError):
        assert_near(graph, train(**RUNS[name], device="cpu", compile=False, horizon=10**6))


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_two_runs_give_the_same_weights_and_so_does_a_resumed_one(train, name):
    settings = RUNS[name] | {"device": "cuda", "compile": True, "precision": "mixed"}
    unit = length(settings)
    whole, again = train(**settings), train(**settings)
    train(**settings | {unit: 100}, horizon=settings[unit], out="cut")
    resumed = train(**settings, out="cut", resume=True)
    assert whole.policy.sha256 == again.policy.sha256 == resumed.policy.sha256
    assert resumed.summary["exact"] and resumed.summary["precision"] == "mixed"


@pytest.mark.gpu
@pytest.mark.parametrize("devices", [("cpu", "cuda"), ("cuda", "cpu")])
@pytest.mark.parametrize("name", RUNS)
def test_a_checkpoint_crosses_devices(train, name, devices):
    settings, unit = RUNS[name] | {"compile": False}, length(RUNS[name])
    train(**settings | {unit: 100}, horizon=settings[unit], out="run", device=devices[0])
    crossed = train(**settings, out="run", resume=True, device=devices[1])
    assert_near(crossed, train(**settings))
    assert crossed.summary["device"] == devices[1] and not crossed.summary["exact"]
    assert callboard.load("run").sha256 == crossed.policy.sha256


@pytest.mark.gpu
@pytest.mark.parametrize("name", RUNS)
def test_the_host_does_not_wait_before_the_round_is_finished(train, monkeypatch, name):
    cls = config.algorithm_class(RUNS[name].get("algorithm", "ppo"))

    def make(self, task, device, usual=cls.learner):
        learner = usual(self, task, device)
        update, finish = learner.update, learner.engine.finish_round

        def strict_update(batch):
            torch.cuda.set_sync_debug_mode("error")
            try:
                return update(batch)
            finally:
                torch.cuda.set_sync_debug_mode("default")

        learner.update = strict_update
        learner.engine.finish_round = lambda: torch.cuda.set_sync_debug_mode("default") or finish()
        return learner

    monkeypatch.setattr(cls, "learner", make)
    assert train(**RUNS[name], device="cuda", compile=True).summary["updates"]


@pytest.mark.gpu
def test_many_replies_in_a_round_give_what_they_give_on_a_cpu(train, monkeypatch):
    monkeypatch.setattr("callboard.replay.sizes.REPLY_BYTES", 10_000)
    assert_near(train(**RUNS["ddqn"], device="cuda", shards=2), train(**RUNS["ddqn"], shards=2))


@pytest.mark.gpu
def test_a_dataset_that_fits_is_moved_once_and_any_other_batch_by_batch(train, monkeypatch):
    def moved(run):
        return watching._last(run.folder / "metrics.jsonl")["learner_moved_bytes"]

    held = train(**RUNS["gan-bc"], device="cuda")
    monkeypatch.setattr(cuda, "has_room", lambda size: False)
    streamed = train(**RUNS["gan-bc"], device="cuda")
    assert held.policy.sha256 == streamed.policy.sha256 and moved(held) < 0.6 * moved(streamed)


@pytest.mark.gpu
def test_cloning_learns(train):
    settings = {"updates": 3000, "hidden": [64, 64], "batch_size": 128, "learning_rate": 1e-3, "tau": 0.02}
    policy = train(None, "gan-bc", dataset=DATASET, device="cuda", compile=True, **settings).policy
    assert np.abs(policy.act(SEEN) - DATASET[0]["actions"]).mean() < 0.15


@pytest.mark.gpu
def test_a_driver_actor_and_buffer_make_no_cuda_context(here):
    script = """
import callboard, torch
callboard.train("ppo", "scripted:Shades", steps=64, envs=2, rollout_steps=16, actors=0, device="cpu")
callboard.train("ddqn", "CartPole-v1", steps=128, envs=2, actors=0, device="cpu")
assert torch.cuda.device_count() and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.gpu
def test_a_full_gpu_names_the_settings_to_lower(train):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(1e-3)
    try:
        with pytest.raises(RunError, match="out of GPU memory\\. Lower --minibatch-size or"):
            train(device="cuda", hidden=[4096, 4096], compile=False)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def test_running_out_of_memory_in_an_update_names_the_settings_to_lower(train, monkeypatch):
    def run(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(engine.Engine, "run", run)
    with pytest.raises(RunError, match="Lower --batch-size or --rollout-steps or --hidden or --envs"):
        train(algorithm="ddqn")


def test_a_learner_that_holds_the_dataset_learns_what_it_would_from_the_buffer(train, monkeypatch):
    expected, start, filled = train(**RUNS["gan-bc"]), LearnerProcess.start, []
    monkeypatch.setattr("callboard.runtime.seating._refuse_misfit", lambda *_: True)
    monkeypatch.setattr(LearnerProcess, "start", lambda *args: start(*args)._replace(wants_dataset=True))
    monkeypatch.setattr("callboard.runtime.buffer_process.BufferProcess.fill", filled.append)
    assert train(**RUNS["gan-bc"]).policy.sha256 == expected.policy.sha256 and not filled


def test_rounds_that_arrive_on_two_threads_are_learned_in_order():
    ppo = PPO(rollout_steps=8)
    learner, _, history = rounds("CartPole-v1", ppo, 2)
    process, learned = LearnerProcess(), {}
    process.start([], ppo, source_and_task("CartPole-v1", ppo, envs=4)[1], "cpu")

    def update(round):
        learned[round] = process.update(round, Served(wire.encode(history[round][0]), True, 0))

    (later := threading.Thread(target=update, args=[1])).start()
    later.join(0.2)
    assert not learned
    update(0)
    later.join()
    np.testing.assert_equal(wire.unpack(learned[1].weights), {"version": 2, "arrays": learner.weights()})


def test_the_choice_of_kernels_is_undone_afterwards():
    def flags():
        matmul, cudnn = torch.backends.cuda.matmul, torch.backends.cudnn
        return torch.are_deterministic_algorithms_enabled(), cudnn.deterministic, matmul.allow_tf32

    with cuda.repeatable("mixed"):
        assert all(flags())
    assert not any(flags())


def test_the_next_batch_is_fetched_while_one_is_in_use():
    fetched = threading.Event()

    def rest():
        fetched.set()
        yield "second", [Served(None, True, 0)]

    deliveries = feed._ahead(("first", [Served(None, False, 0)]), rest())
    assert next(deliveries)[0] == "first" and fetched.wait(5)
    assert [batch for batch, _ in deliveries] == ["second"]
