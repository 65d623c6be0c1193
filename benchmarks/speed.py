"""Time Callboard beside its peers on the same work, and print the ratios. Run it as `make benchmark`.

Each peer first tries all of its set-ups. Then its fastest one and Callboard take turns, so that a machine
that drifts slows them alike. Callboard runs through its command line, on Ray, with all else at its defaults.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from peers import SETUPS
from workloads import WORKLOADS


def time_callboard(workload, extra=""):
    flags = [
        f"--{name.replace('_', '-')}={value}" for name, value in dataclasses.asdict(workload.work).items()
    ]
    command = [sys.executable, "-m", "callboard", "train", workload.algorithm, f"--steps={workload.steps}"]
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile("w+") as log:
        metrics, launch = Path(folder, "metrics.jsonl"), time.time()
        command += [*flags, *extra.split(), "--device=cpu", f"--out={folder}"]
        with subprocess.Popen(command, stdout=log, stderr=log) as run:
            while run.poll() is None and not (metrics.exists() and '"loss"' in metrics.read_text()):
                time.sleep(0.05)
            start_up = time.time() - launch
        if run.returncode:
            log.seek(0)
            sys.exit(log.read())
        lines = [line for line in map(json.loads, metrics.read_text().splitlines()) if line["updates"]]
    first, last = lines[1], lines[-1]
    return (last["steps"] - first["steps"]) / (last["seconds"] - first["seconds"]), start_up


def time_peer(peer, name, setup):
    launch = time.time()
    with tempfile.TemporaryDirectory() as folder:
        command = [
            sys.executable,
            Path(__file__).resolve().with_name("peers.py"),
            peer,
            name,
            json.dumps(setup),
        ]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    result = json.loads(done.stdout.splitlines()[-1])
    return result["rate"], result["first_update"] - launch


def compare(name, repeats, peers):
    workload = WORKLOADS[name]
    rows = {
        f"Callboard {flags}".strip(): functools.partial(time_callboard, workload, flags)
        for flags in ("", *workload.variants)
    }
    time_callboard(workload)  # Fills the compile cache.
    for peer in peers:
        setups = SETUPS[peer]
        rates = [time_peer(peer, name, setup)[0] for setup in setups]
        for setup, rate in zip(setups, rates, strict=True):
            print(f"{name}: {peer} {setup}: {rate:,.0f} steps/s", file=sys.stderr)
        rows[peer] = functools.partial(time_peer, peer, name, setups[rates.index(max(rates))])
    turns = [{row: timer() for row, timer in rows.items()} for _ in range(repeats)]

    medians = {row: statistics.median(turn[row][0] for turn in turns) for row in rows}
    fastest = max(medians[peer] for peer in peers)
    print(f"\n| `{name}` | steps/s | range | × fastest peer | start to first updates |\n|{' --- |' * 5}")
    for row, median in medians.items():
        rates, start_ups = zip(*(turn[row] for turn in turns), strict=True)
        print(
            f"| {row} | {median:,.0f} | {min(rates):,.0f} to {max(rates):,.0f} | {median / fastest:.2f} "
            f"| {statistics.median(start_ups):.1f} s |"
        )
    reached = medians["Callboard"] >= workload.mark * fastest
    print(f"\nThe mark of {workload.mark}x is {'reached' if reached else 'MISSED'}.", flush=True)
    return reached


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="+", default=list(SETUPS), choices=SETUPS)
    options = parser.parse_args()
    missed = [name for name in options.workloads if not compare(name, options.repeats, options.peers)]
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
