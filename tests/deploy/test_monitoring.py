"""The shipped configuration, in a real Prometheus."""

import json
import re
import shutil
import socket
import subprocess
import time
import urllib.parse
import urllib.request
from pathlib import Path

import pytest
from sleepers import Sleeper

import callboard

ROOT = Path(__file__).parents[2]
NAME = 'a "run" \\ {of} ü\nits own'
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="Prometheus is not installed")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as spare:
        return spare.getsockname()[1]


def get(port, path=""):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(
        f"http://127.0.0.1:{port}/{path}"
    ) as reply:
        return reply.read()


def promtool(*arguments, **options):
    done = subprocess.run(["promtool", *arguments], capture_output=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_prometheus
def test_the_configuration_is_valid_and_each_alert_fires_when_it_should():
    promtool("check", "config", ROOT / "deploy/prometheus/prometheus.yml")
    promtool("test", "rules", Path(__file__).with_name("alerts_test.yml"))


@needs_prometheus
def test_every_query_of_the_dashboard_and_the_alerts_finds_its_series(train, here):
    ours, theirs = free_port(), free_port()
    config = shutil.copytree(ROOT / "deploy/prometheus", here / "prometheus") / "prometheus.yml"
    config.write_text(config.read_text().replace("head:9400", f"127.0.0.1:{ours}"))
    dashboard = json.loads((ROOT / "deploy/grafana/dashboards/callboard.json").read_text())
    missing = {
        target["expr"].replace("$run", "(?s).+")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    }
    # A healthy run fires no alert, so each comparison is made to give 0 or 1.
    rules = re.findall("expr: (.*)", config.with_name("alerts.yml").read_text())
    missing |= {re.sub("([<>]) ", r"\1 bool ", rule) for rule in rules}
    assert len(missing) > 20
    deadline, names = time.monotonic() + 60, set()

    def ask(line):
        for query in list(missing) if line["seconds"] > 8 else ():
            found = json.loads(get(theirs, f"api/v1/query?{urllib.parse.urlencode({'query': query})}"))[
                "data"
            ]["result"]
            names.update(each["metric"]["run"] for each in found)
            missing.difference_update([query] * bool(found))
        assert time.monotonic() < deadline, missing
        if not missing:
            promtool("check", "metrics", input=get(ours))
            raise callboard.StopRun

    flags = [f"--config.file={config}", f"--web.listen-address=127.0.0.1:{theirs}"]
    with subprocess.Popen(["prometheus", *flags], stderr=subprocess.DEVNULL) as server:
        try:
            settings = {
                "wrappers": "DiscretizeAction(bins=3)",
                "envs": 1,
                "eval_every": 500,
                "eval_episodes": 1,
            }
            train(
                Sleeper,
                "ddqn",
                **settings,
                steps=1e6,
                compile=False,
                out=NAME,
                metrics_port=ours,
                callback=ask,
            )
        finally:
            server.terminate()
    assert names == {NAME}


def test_the_compose_job_s_pendulum_moves_as_gymnasium_s_does(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "deploy/job")
    fine, coarse = __import__("pendulum").make(), Sleeper(0)
    for env in (fine, coarse):
        env.reset(seed=1)
    (first, reward, *_), (second, expected, *_) = (env.step([1.5]) for env in (fine, coarse))
    assert first == pytest.approx(second, abs=0.02) and reward == pytest.approx(expected)
