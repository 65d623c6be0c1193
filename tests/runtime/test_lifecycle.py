"""A run as a process: what it opens while it lives, and what it leaves when it ends."""

import contextlib
import ipaddress
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import faults
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

import callboard
from callboard.runtime.checkpoints import Checkpoints


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.1)
    return result


def alive(processes):
    def is_alive(process):
        with contextlib.suppress(psutil.NoSuchProcess):
            return process.is_running() and process.status() != psutil.STATUS_ZOMBIE

    return [process for process in processes if is_alive(process)]


@pytest.fixture
def start(here):
    started = []

    def start(flags):
        command = [sys.executable, *f"-m callboard train ppo --out run --steps 1e9 {flags}".split()]
        started.append(psutil.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True))
        return started[-1]

    yield start
    for driver in alive(started):
        for process in [*driver.children(recursive=True), driver]:
            process.kill()


def is_loopback(address):
    ip = ipaddress.ip_address(address.ip)
    return (getattr(ip, "ipv4_mapped", None) or ip).is_loopback


def test_a_default_run_stays_on_loopback_and_serves_its_metrics(start, here, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", "127.0.0.1:9")  # It must not try to join that.
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    driver = start(f"--env CartPole-v1 --no-compile --metrics-port {port}")
    lines = here / "run/metrics.jsonl"
    wait_for(lambda: lines.exists() and len(lines.read_text().splitlines()) >= 3)

    processes = [driver, *driver.children(recursive=True)]
    connections = [each for process in alive(processes) for each in process.net_connections()]
    assert sum(each.status == psutil.CONN_LISTEN for each in connections) >= 6
    assert [
        each for each in connections if not all(map(is_loopback, filter(None, [each.laddr, each.raddr])))
    ] == []
    titles = {process: " ".join(process.cmdline()) for process in alive(processes)}
    assert not [
        title
        for title in titles.values()
        if "dashboard/dashboard.py" in title or "/_private/monitor.py" in title
    ]
    assert not [title for title in titles.values() if title.startswith("ray::") and "Agent" in title]
    for role in ("Actor", "Buffer", "Learner"):
        [process] = [process for process, title in titles.items() if title.startswith(f"ray::{role}")]
        assert any("libtorch" in each.path for each in process.memory_maps()) == (role != "Buffer")

    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}"
    ) as reply:
        families = text_string_to_metric_families(reply.read().decode())
    scraped = {sample.name: sample.value for family in families for sample in family.samples}
    [line] = wait_for(
        lambda: [
            line
            for line in map(json.loads, lines.read_text().splitlines())
            if line["steps"] == scraped["callboard_steps_total"]
        ]
    )
    assert scraped["callboard_updates_total"] == line["updates"] > 0
    for name in ("episode_return", "policy_loss", "value_loss"):
        assert scraped[f"callboard_{name}"] == line[name]


@pytest.mark.parametrize(
    ("flags", "send", "number"),
    [
        ("--env scripted:hanging --rollout-steps 30 --actors 1", os.killpg, signal.SIGTERM),
        ("--env scripted:hanging --rollout-steps 30 --actors 0", os.kill, signal.SIGINT),
    ],
)
def test_a_signal_saves_the_policy_and_leaves_no_process(start, here, flags, send, number):
    driver = start(f"{flags} --no-compile")
    wait_for((here / "run/metrics.jsonl").exists)
    children = driver.children(recursive=True)
    send(driver.pid, number)
    _, errors = driver.communicate(timeout=20)
    assert driver.returncode == 128 + number
    assert "Saved the policy" in errors and "Traceback" not in errors and "SIGTERM received" not in errors
    wait_for(lambda: not alive(children), seconds=2)
    summary = json.loads((here / "run/summary.json").read_text())
    assert summary["status"] == "interrupted" and summary["updates"] > 0
    assert callboard.load("run").sha256 == summary["weights_sha256"]
    checkpoint = Checkpoints(here / "run/checkpoints", print).newest()
    assert checkpoint.state["team"]["standing"][1:3] == (summary["steps"], summary["updates"])


def test_a_short_campaign_of_faults_ends_with_the_calm_weights(here):
    blows = [("Actor", "any time"), ("Learner", "a checkpoint"), ("driver", "recovery")]
    assert faults.campaign(here, f"{faults.RUNS['ddqn']} --steps 7000 --no-compile", blows, random.Random(0))


@pytest.mark.slow
def test_a_signal_during_compilation_leaves_no_process_and_no_folder(start, here, monkeypatch):
    for name in ("TORCHINDUCTOR_CACHE_DIR", "XDG_CACHE_HOME"):
        monkeypatch.setenv(name, str(here / "cache"))
    driver = start("--env CartPole-v1 --device cpu")

    def is_compiling():
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(child.name() == "cc1plus" for child in driver.children(recursive=True))

    wait_for(is_compiling)
    children = driver.children(recursive=True)
    driver.terminate()
    _, errors = driver.communicate(timeout=60)
    assert driver.returncode == 143 and "Traceback" not in errors
    wait_for(lambda: not alive(children), seconds=2)
    assert not (here / "run").exists()
