"""One run on a cluster of `ray start` nodes that join, die and are cut off. It needs root and `ip`."""

import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import network
from faults import Job, calm, find, verdict

ADDRESS, JOIN_MARK = f"{network.HEAD}:6379", 15
RUN = "ddqn --env sleepers:Sleeper --wrappers DiscretizeAction(bins=5)"
RUN += " --envs 6 --hidden 32 --prioritised --no-compile"
PLACES = f"--address {ADDRESS} --actors-on pool=spot --buffers-on roomy"
PLACES += " --silence-seconds 10 --checkpoint-seconds 5"
SMALL = "--block --object-store-memory=100000000"


def expect(condition, claim, job):
    if not condition:
        raise SystemExit(f"Not so: {claim}\n{job.log()}")
    print(claim, flush=True)


def says(job, words):
    """Wait for a further line with these words."""
    before = job.log().count(words)
    return job.until(lambda: job.log().count(words) > before)


def demands():
    return subprocess.run(["ray", "status", f"--address={ADDRESS}"], capture_output=True, text=True).stdout


def rehearse(disk, log):
    def node(flags="--num-cpus=1 --labels=pool=spot"):
        return network.Machine(
            f"ray start --address={ADDRESS} --node-ip-address={{address}} {SMALL} {flags}", disk, log
        )

    def folder(name):
        (disk / name).mkdir()
        shutil.copy(Path(__file__).with_name("sleepers.py"), disk / name)
        return disk / name

    head = f"ray start --head --node-ip-address={network.HEAD} --num-cpus=0 --include-dashboard=false {SMALL}"
    subprocess.Popen([*head.split(), f"--temp-dir={disk}/ray"], stdout=log, stderr=log)
    flags = f"{RUN} --steps 36000"
    expected = calm(folder("calm"), f"{flags} --env-kwargs seconds=0")
    gpu = node("--num-cpus=1 --num-gpus=1")
    roomy = node("--num-cpus=0 --resources='{{\"roomy\":1}}'")
    first = node()
    while demands().count(" node_") < 4:
        time.sleep(1)

    stranger = Job(folder("stranger"), f"{flags} {PLACES}", prefix=["env", "RAY_AUTH_TOKEN=wrong"])
    expect(stranger.driver.wait() == 2, "A driver with the wrong token is refused.", stranger)
    job = Job(folder("main"), f"{flags} {PLACES}")
    job.until(lambda: len(job.lines()) > 3)
    is_placed = find(gpu.root, "Learner") and find(roomy.root, "Buffer") and find(first.root, "Actor")
    expect(
        is_placed,
        "The learner is on the GPU node, and the buffer and the actor are where they were pinned.",
        job,
    )
    expect("pending tasks/actors" in demands(), "The autoscaler has been asked for more actors.", job)

    start, second = time.monotonic(), node()
    says(job, "An actor joined")
    job.until(lambda: job.lines()[-1]["steps_per_second"] > 220)  # One actor can't pass 200.
    seconds = time.monotonic() - start
    print(f"A new node has sped the run up {seconds:.1f} s after its `ray start` began.")

    second.cut_off()
    expect(says(job, "Lost an actor") and job.advance(), "A node is cut off, and the run goes on.", job)
    second.reconnect()
    expect(says(job, "An actor joined"), "The node comes back, and has an actor again.", job)
    job.advance()
    first.kill()
    expect(says(job, "Lost an actor") and job.advance(), "A node is killed, and the run goes on.", job)
    second.kill()
    expect(says(job, "There is no actor"), "With no actor left, the run says that it waits.", job)
    node("--num-cpus=3 --labels=pool=spot")
    expect(job.advance(), "It goes on when a node comes.", job)
    node("--num-cpus=0 --resources='{{\"roomy\":1}}'")
    roomy.kill()
    expect(
        says(job, "Going back to the checkpoint"), "The buffer's node is killed, and the run goes back.", job
    )
    summary = job.finish()
    expect(verdict(summary) == expected and summary["exact"], "It ends with the calm run's weights.", job)
    time.sleep(6)  # The autoscaler looks every five seconds.
    expect("pending tasks/actors" not in demands(), "Its request for actors is withdrawn.", job)
    print(job.log())

    short = f"{RUN} --steps 3000 --env-kwargs seconds=0.002"
    pair = [Job(folder(f"seed{seed}"), f"{short} --seed {seed} {PLACES} --actors 1") for seed in (1, 2)]
    for seed, each in enumerate(pair, 1):
        is_calm = verdict(each.finish()) == calm(folder(f"calm{seed}"), f"{short} --seed {seed}")
        expect(is_calm, f"Run {seed} of two that share the cluster has its own calm weights.", each)
    expect(seconds < JOIN_MARK, f"The join took under {JOIN_MARK} s.", job)


if __name__ == "__main__":
    network.run_apart()
    with tempfile.TemporaryDirectory() as home, tempfile.TemporaryDirectory(dir="/tmp") as disk:
        network.enter(home)
        os.environ["RAY_TMPDIR"] = disk
        with Path(home, "log").open("w") as log:
            try:
                rehearse(Path(disk), log)
            finally:
                network.leave()
