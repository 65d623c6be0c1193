"""Run the Compose file's own commands and variables without Docker, each service in a network namespace.

It needs root, `ip`, Prometheus, and Compose to read the file. A scratch folder stands in for the volumes.
"""

import argparse
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import tempfile
import time
import urllib.request
from pathlib import Path

import network

import callboard

ROOT = Path(__file__).resolve().parents[1]


def until(condition, claim):
    deadline = time.monotonic() + 180
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise SystemExit(f"Not so: {claim}")
        time.sleep(0.5)
    print(claim, flush=True)
    return value


def rehearse(services, disk, log):
    def here(text):
        return re.sub(r"(^|=)/(deploy|job|runs|secrets|prometheus|etc/prometheus)\b", rf"\1{disk}/\2", text)

    def start(name):
        service = services[name]
        command = ["prometheus"] * (name == "prometheus") + [here(word) for word in service["command"]]
        given = {key: here(value) for key, value in service.get("environment", {}).items()}
        environment = {key: value for key, value in os.environ.items() if not key.startswith("RAY_AUTH")}
        environment |= given | {"RAY_TMPDIR": f"{disk}/tmp"}
        cwd = here(service.get("working_dir", "/"))
        return network.Machine(shlex.join(command), disk / "tmp", log, environment, cwd)

    def name_the_head(machine):
        nodes = "".join(f"{network.HEAD[:-1]}{number} node{number}\n" for number in range(2, 30))
        (disk / "hosts").write_text(f"127.0.0.1 localhost\n{machine.address} head\n{nodes}")
        return machine

    def rate(actors):
        def rates():
            lines = (
                (run / "metrics.jsonl").read_text().split("\n")[:-1]
                if (run / "metrics.jsonl").exists()
                else []
            )
            found = [
                line["steps_per_second"] for line in map(json.loads, lines) if line["live_actors"] == actors
            ]
            return len(found) > 8 and statistics.median(found[3:])

        return until(rates, f"It trains with {actors} actor nodes.")

    def scraped():
        query = f"http://{prometheus.address}:9090/api/v1/query?query=callboard_live_actors"
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(query) as reply:
            return [each["value"][1] for each in json.load(reply)["data"]["result"]]

    for name in ("tmp", "runs", "secrets/ray", "secrets/grafana"):
        (disk / name).mkdir(parents=True)
    for source, target in (
        ("deploy", "deploy"),
        ("deploy/job", "job"),
        ("deploy/prometheus", "etc/prometheus"),
    ):
        shutil.copytree(ROOT / source, disk / target)
    run = disk / "runs/pendulum"
    name_the_head(secrets := start("secrets"))
    subprocess.run(["mount", "--bind", disk / "hosts", "/etc/hosts"], check=True)  # In this namespace alone.
    secrets.root.wait()
    head = name_the_head(start("head"))
    actors, prometheus = [start("actor")], start("prometheus")
    one = rate(1)
    actors.append(start("actor"))
    print(f"The second took it from {one:,.0f} to {rate(2):,.0f} steps a second.")
    until(lambda: scraped() == ["2"], "Prometheus sees both.")
    print(callboard.status(run))

    [driver], began = head.root.children(), time.monotonic()
    driver.terminate()
    print(f"After SIGTERM the head exits with {head.root.wait()}, in {time.monotonic() - began:.1f} s.")
    reached = callboard.status(run).progress
    name_the_head(start("head"))
    until(
        lambda: all(each.root.poll() is not None for each in actors),
        "The old actor nodes end, to be restarted.",
    )
    start("actor")
    until(
        lambda: callboard.status(run).progress > reached, f"The restarted job goes on past {reached:,} steps."
    )
    if f"Going on from {reached:,} steps" not in Path(log.name).read_text() or head.root.returncode != 143:
        raise SystemExit("It did not resume where it had stopped.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--compose", default="docker compose", help="the command for Compose")
    compose = [*parser.parse_args().compose.split(), "-f", ROOT / "docker-compose.yml"]
    network.run_apart()
    subprocess.run([*compose, "-f", ROOT / "deploy/compose.gpu.yml", "config", "--quiet"], check=True)
    config = json.loads(subprocess.check_output([*compose, "config", "--format", "json"]))
    with tempfile.TemporaryDirectory(dir="/tmp") as scratch, Path(scratch, "log").open("a") as output:
        network.enter(scratch)
        try:
            rehearse(config["services"], Path(scratch), output)
        except BaseException:
            print(Path(output.name).read_text()[-6000:])
            raise
        finally:
            network.leave()
