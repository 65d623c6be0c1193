"""Time Callboard beside its peers on the same work, and print the ratios. Run it as `make benchmark`.

Each peer first tries all of its set-ups. Then the fastest of them all and Callboard take turns, so that a
machine that drifts slows them alike. Callboard runs through its command line, on Ray, at its defaults.
"""

import argparse
import functools
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from faults import Job
from peers import SETUPS
from workloads import HEADLINE, WORKLOADS

HERE = Path(__file__).resolve().parent
TRIAL_SECONDS, TIMED_SECONDS = 2, 6
NEAR_THE_FLOOR = 0.8  # The share of its rate at which a run takes 25% longer.


class Timing(NamedTuple):
    rate: float
    start_up: float  # Until the first round of updates has ended.
    learner_share: float = 0


def time_callboard(workload, extra=""):
    def lines():
        return [line for line in job.lines() if line["updates"]]

    def is_timed():
        return len(seen := lines()) > 3 and seen[-1]["seconds"] - seen[1]["seconds"] >= TIMED_SECONDS

    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(HERE / "workloads.py", folder)
        launch, job = time.time(), Job(Path(folder), f"{workload.flags()} --steps=1e7 --device=cpu {extra}")
        start_up = job.until(lines) and time.time() - launch
        if not job.until(is_timed, pause=0.5):
            sys.exit(job.log())
        _, first, *_, last = lines()
        job.driver.terminate()
        job.driver.wait()
    steps, busy, seconds = (last[key] - first[key] for key in ("steps", "learner_work_seconds", "seconds"))
    return Timing(steps / seconds, start_up, busy / seconds)


def run(script, *arguments, python=sys.executable):
    """What a script prints last, as JSON."""
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([python, HERE / script, *arguments], cwd=folder, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def time_peer(peer, name, setup, seconds=TIMED_SECONDS):
    python = os.environ["OLDER_PYTHON"] if peer == "Sample Factory" else sys.executable
    launch, result = time.time(), run("peers.py", peer, name, json.dumps(setup), str(seconds), python=python)
    return Timing(result["rate"], result["first_update"] - launch)


def best_set_ups(name, peers, file):
    """For each peer its rate and set-up, which `file` keeps for later calls."""
    found = json.loads(file.read_text()) if file.exists() else {}
    for peer in (peer for peer in peers if peer not in found):
        # A process for each environment pays only where a step costs far more than a message.
        setups = [each for each in SETUPS[peer] if WORKLOADS[name].is_costly or "subprocesses" not in each]
        trials = ([time_peer(peer, name, each, TRIAL_SECONDS).rate, each] for each in setups)
        found[peer] = max(trials, key=lambda trial: trial[0])
        file.write_text(json.dumps(found))
    return {peer: found[peer] for peer in peers}


def compare(name, repeats, peers, folder):
    workload = WORKLOADS[name]
    tried = best_set_ups(name, [peer for peer in workload.peers if peer in peers], folder / f"{name}.json")
    rows = {flags: functools.partial(time_callboard, workload, flags) for flags in ("", *workload.variants)}
    if fastest := max(tried, key=lambda peer: tried[peer][0], default=None):
        rows[fastest] = functools.partial(time_peer, fastest, name, tried[fastest][1])
    turns = [{row: timer() for row, timer in rows.items()} for _ in range(repeats)]
    rates = {row: sorted(turn[row].rate for turn in turns) for row in rows}
    medians, floor = {row: statistics.median(each) for row, each in rates.items()}, run("floors.py", name)
    print(
        f"\n{name}: floor {floor:,.0f}; tried", ", ".join(f"{p} {r:,.0f} {s}" for p, (r, s) in tried.items())
    )
    for row, median in medians.items():
        ratio = f"{median / medians[fastest]:.2f}x, " if fastest else ""
        print(
            f"  {row or 'Callboard'}: {median:,.0f} ({rates[row][0]:,.0f} to {rates[row][-1]:,.0f}), {ratio}"
            f"{median / floor:.0%} of the floor; first updates after {turns[-1][row].start_up:.1f} s",
            flush=True,
        )
    is_near = name not in HEADLINE and medians[""] >= NEAR_THE_FLOOR * floor
    return is_near or bool(fastest and medians[""] >= workload.mark * medians[fastest])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=list(WORKLOADS), help=", ".join(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--peers", nargs="*", default=list(SETUPS), choices=SETUPS)
    parser.add_argument("--folder", type=Path, default="build/speed", help="keeps the peers' best set-ups")
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    missed = [n for n in options.workloads if not compare(n, options.repeats, options.peers, options.folder)]
    print(f"\nMarks missed: {', '.join(missed) or 'none'}.")
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
