"""Time GAN-BC beside the same update in eager torch, and measure the loading of large datasets.

Both use the published sizes, and HalfCheetah's 17 observations and 6 actions.
"""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from pathlib import Path

import h5py
import numpy as np
import plain
import psutil
import torch

OBSERVATIONS, ACTIONS, BATCH, MARK = 17, 6, 256, 2


def write(path, rows):
    rng = np.random.default_rng(0)
    columns = {
        "observations": rng.random((rows, OBSERVATIONS), np.float32),
        "actions": rng.random((rows, ACTIONS), np.float32),
    }
    if path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        with h5py.File(path, "w") as file:
            file.update(columns)
    return sum(column.nbytes for column in columns.values())


def command(dataset, out, *flags):
    return [
        sys.executable,
        "-m",
        "callboard",
        "train",
        "gan-bc",
        f"--dataset={dataset}",
        f"--out={out}",
        "--device=cpu",
        "--quiet",
        *flags,
    ]


def time_callboard(dataset):
    with tempfile.TemporaryDirectory() as out:
        subprocess.run(
            command(dataset, out, "--updates=2000", "--compile"), check=True, stdout=subprocess.DEVNULL
        )
        _, first, *_, last = map(json.loads, Path(out, "metrics.jsonl").read_text().splitlines())
    return (last["updates"] - first["updates"]) / (last["seconds"] - first["seconds"])


def time_eager(threads):
    torch.set_num_threads(threads)
    update = plain.gan(OBSERVATIONS, ACTIONS, BATCH)
    return 400 / timeit.repeat(update, number=400, repeat=2)[1]


def speed(folder):
    write(dataset := folder / "speed.npz", 100_000)
    rows = {
        "Callboard": lambda: time_callboard(dataset),
        "eager, 1 thread": lambda: time_eager(1),
        "eager, 2 threads": lambda: time_eager(2),
    }
    turns = [{name: timer() for name, timer in rows.items()} for _ in range(3)]
    medians = {name: statistics.median(turn[name] for turn in turns) for name in rows}
    best = max(list(medians.values())[1:])
    print(f"| GAN-BC | updates/s | range | × eager |\n|{' --- |' * 4}")
    for name, median in medians.items():
        rates = [turn[name] for turn in turns]
        print(
            f"| {name} | {median:.0f} | {min(rates):.0f} to {max(rates):.0f} | {median / best:.2f} |",
            flush=True,
        )
    return medians["Callboard"] >= MARK * best


def load_once(dataset):
    """The seconds of a run of one update on Ray, and the peak memory of all its processes together."""
    with tempfile.TemporaryDirectory() as out:
        run, peak = psutil.Popen(command(dataset, out, "--updates=1"), stdout=subprocess.DEVNULL), 0
        while run.poll() is None:
            with contextlib.suppress(psutil.Error):
                peak = max(
                    peak, sum(each.memory_full_info().pss for each in [run, *run.children(recursive=True)])
                )
            time.sleep(0.2)
        return json.loads(Path(out, "summary.json").read_text())["seconds"], peak


def loading(folder):
    print(
        f"\n| file | rows | data | run of one update | peak memory, less that at 1,000 rows "
        f"|\n|{' --- |' * 5}"
    )
    for suffix in (".hdf5", ".npz"):
        floor = None
        for rows in (1_000, 1_000_000, 10_000_000):
            size = write(dataset := folder / f"data{suffix}", rows)
            seconds, peak = load_once(dataset)
            floor = floor or peak
            print(
                f"| {suffix} | {rows:,} | {size / 1e6:,.0f} MB | {seconds:.1f} s | "
                f"{(peak - floor) / 1e6:,.0f} MB |",
                flush=True,
            )
    return True


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "loading"], help="speed, loading")
    with tempfile.TemporaryDirectory() as scratch:
        reached = [
            {"speed": speed, "loading": loading}[part](Path(scratch)) for part in parser.parse_args().parts
        ]
    sys.exit(not all(reached))
