"""What metrics, the status file and scraping cost on `cartpole`, as a share of one core.

Two runs differ by more than the cost, so it is not taken from their rates. The functions are timed instead.
"""

import collections
import socketserver
import sys
import tempfile
import threading
import time
import urllib.request
from unittest import mock

import callboard
from callboard.runtime import metrics, run_folder

PORT, MARK = 9401, 0.01
spent = collections.Counter()


def timed(cls, name):
    def method(*args, original=getattr(cls, name)):  # noqa: B008
        start = time.thread_time()
        try:
            return original(*args)
        finally:
            spent[name] += time.thread_time() - start

    return mock.patch.object(cls, name, method)


def main():
    marks, opener = [], urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def scrape(line):
        """Every second, which is five times as often as the shipped configuration does."""
        [monitor] = [thread for thread in threading.enumerate() if thread.name == "monitor"]
        spent["status"] = time.clock_gettime(time.pthread_getcpuclockid(monitor.ident))
        marks.append((line["seconds"], spent.copy()))
        opener.open(f"http://127.0.0.1:{PORT}").read()

    work = {"envs": 64, "rollout_steps": 64, "minibatch_size": 1024, "epochs": 4, "steps": 1_500_000}
    with (
        timed(metrics.Metrics, "record"),
        timed(metrics.Metrics, "report"),
        timed(run_folder.RunFolder, "append_metrics"),
        timed(socketserver.ThreadingMixIn, "process_request_thread"),
        tempfile.TemporaryDirectory() as out,
    ):
        callboard.train("ppo", "CartPole-v1", **work, out=out, metrics_port=PORT, callback=scrape, quiet=True)
    (start, before), *_, (end, after) = marks[1:]
    shares = {name: seconds / (end - start) for name, seconds in (after - before).items()}
    print(
        ", ".join(f"{name} {share:.3%}" for name, share in shares.items()),
        f"in all {sum(shares.values()):.2%}",
    )
    return sum(shares.values()) >= MARK


if __name__ == "__main__":
    sys.exit(main())
