import functools
import json
import threading
import time

import pytest
from scripted import Steady
from sleepers import Sleeper

import callboard
from callboard import InputError, RunError
from callboard.cli import main
from callboard.core.experiment import Task
from callboard.runtime import diagnosis, monitor


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(monitor, "SECONDS", 0.05)
    monkeypatch.setattr(diagnosis, "STUCK_SECONDS", 0.5)


def test_a_live_run_has_progress_time_left_and_health(train, capsys):
    seen = []

    def look(line):
        if line["seconds"] > 2:
            time.sleep(0.2)
            seen.extend([line, callboard.status("run")])
            raise callboard.StopRun

    summary = train(Sleeper, steps=10_000, out="run", callback=look).summary
    line, found = seen
    assert (found.state, found.progress, found.length, found.exact) == (
        "running",
        line["steps"],
        10_000,
        True,
    )
    assert 50 < found.per_second < 200 and found.seconds_left == (10_000 - found.progress) / found.per_second
    assert (found.health["live_actors"], found.bottleneck, found.more_cpus) == (1, "actors", 3)
    assert main(["status", "run", "--json"]) == 0
    ended = json.loads(capsys.readouterr().out)
    assert (ended["state"], ended["advice"], ended["seconds_left"]) == ("stopped", summary["advice"], None)


def test_a_run_that_ended_without_a_word_is_dead(train, here, capsys):
    (train(Steady, out="my run").folder / "summary.json").unlink()
    with (here / "my run/metrics.jsonl").open("a") as file:
        file.write('{"steps": 9')
    assert main(["status", "my run"]) == 0
    assert capsys.readouterr().out.startswith("Dead: 256 of 256 steps")
    assert callboard.status("my run").advice.endswith("callboard resume 'my run'")
    (here / "my run/summary.json").write_text("[1")
    for folder, message in (("my run", "damaged"), (".", "no run"), ("nowhere", "no run")):
        with pytest.raises(InputError, match=message):
            callboard.status(folder)


def test_a_hung_step_is_named_without_ray_too(train):
    seen = []
    threading.Timer(1.7, lambda: seen.append(callboard.status("run"))).start()
    with pytest.raises(RunError, match="hung"):
        train(functools.partial(Steady, "hang"), step_timeout=2, out="run")
    assert seen[0].bottleneck == "environment" and "in environment 0 at its step 40 for" in seen[0].advice


@pytest.mark.parametrize(
    ("work", "lag", "bottleneck", "more", "words"),
    [
        ((38, 1, 2), 1, "actors", 15, "Up to 15 more CPUs"),
        ((38, 0.1, 0.2), 1, "actors", 28, "more than 32 actors, raise --envs"),
        ((20, 1, 9.5), 1, "learner", 0, "95% of the time"),
        ((20, 9, 5), 1, "buffers", 0, "--shards"),
        ((20, 1, 4), 0, "waiting", 0, "--lag 1"),
        ((12, 1, 1), 1, "waiting", 0, "--pacing free"),
    ],
)
def test_the_limit_of_four_actors_over_ten_seconds(work, lag, bottleneck, more, words):
    done = dict(
        zip(["actors_work_seconds", "buffers_work_seconds", "learner_work_seconds"], work, strict=True)
    )
    task = Task(None, 1, 0, 32, lag, False, 32, 1, False)
    done |= {"actors_wait_seconds": 40 - work[0], "buffers_wait_seconds": 10 - work[1]}
    found = diagnosis.slow(done | {"learner_wait_seconds": 10 - work[2]}, task, 4, is_local=False)
    assert (found.bottleneck, found.more_cpus) == (bottleneck, more) and words in found.advice
