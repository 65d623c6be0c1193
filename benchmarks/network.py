"""Machines for a test cluster: network namespaces on one bridge, with no route out. It needs root."""

import contextlib
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

import psutil

HEAD = "10.77.0.1"
APART = ["unshare", "--net", "--uts", "--pid", "--fork", "--kill-child", "--mount-proc"]


def ip(*commands, inside=()):
    subprocess.run([*inside, "ip", "-batch", "-"], input="\n".join(commands), text=True, check=True)


def enter(home):
    """Go on as the head machine. When this process ends, so does everything that it has started."""
    # A cluster config in the home folder keeps Ray from asking the cloud metadata addresses.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    os.environ.update(
        HOME=str(home),
        PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
    )
    ip("link set lo up", "link add hub type bridge", f"address add {HEAD}/24 dev hub", "link set hub up")


def leave():
    children = psutil.Process().children(recursive=True)
    for child in children:
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    psutil.wait_procs(children, timeout=5)


def run_apart():
    """Start this script again in namespaces of its own, unless it is there already."""
    if os.getpid() != 1:
        os.execvp(APART[0], [*APART, sys.executable, *sys.argv])


class Machine:
    """It runs `command`, and sees an empty folder of its own in place of `private`."""

    count = 1

    def __init__(self, command, private, log, environment=None, cwd="/"):
        Machine.count += 1
        self.link, self.address = f"wire{Machine.count}", f"{HEAD[:-1]}{Machine.count}"
        script = f'mount -t tmpfs none "$0" && hostname node{Machine.count} && read wired'
        script += f" && exec {command.format(address=self.address)}"
        options = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log, "env": environment, "cwd": cwd}
        self.root = psutil.Popen([*APART, "sh", "-c", script, private], **options)
        while not self.root.children():
            time.sleep(0.01)
        pid = self.root.pid
        ip(
            f"link add {self.link} type veth peer name eth0 netns {pid}",
            f"link set {self.link} master hub up",
        )
        inside = ["nsenter", "--net", f"--target={pid}"]
        ip("link set lo up", f"address add {self.address}/24 dev eth0", "link set eth0 up", inside=inside)
        self.root.stdin.write(b"\n")
        self.root.stdin.close()

    def cut_off(self):
        ip(f"link set {self.link} nomaster")

    def reconnect(self):
        ip(f"link set {self.link} master hub")

    def kill(self):
        self.root.kill()
        self.root.wait()
