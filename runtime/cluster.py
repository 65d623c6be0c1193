"""Start a private Ray cluster, or join the user's."""

import contextlib
import functools
import logging
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import psutil

from callboard.core.errors import InputError

# The raylet would wait for two agents, which serve the dashboard and runtime environments. It insists on
# their processes, so each is one that waits for the end of its input, which comes with the raylet's.
NO_AGENTS = [
    "--dashboard_agent_command=sh -c 'exec cat'",
    "--runtime_env_agent_command=sh -c 'exec cat'",
    "--dashboard_agent_listen_port=-1",
    "--runtime_env_agent_port=-1",
    "--metrics_agent_port=-1",
    "--metrics_export_port=-1",
]


def connected() -> bool:
    import ray

    return bool(ray.is_initialized())


def address() -> str:
    """Of the cluster that this process is connected to."""
    import ray

    return str(ray.get_runtime_context().gcs_address)


@contextlib.contextmanager
def embedded(
    cpus: int, gpus: int = 0, meanwhile: Callable[[], object] = lambda: None, *, agents: bool = False
) -> Iterator[None]:
    """A cluster on loopback alone, which asks nothing of any other host. `meanwhile` runs while it starts.

    Ray's dashboard process asks the cloud metadata addresses where it is, even when it is switched off, and
    no public option keeps it from starting. `mock.patch` fails loudly if these private names ever vanish.
    `agents` are for Ray's libraries, which need runtime environments.
    """

    environment = {
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Despite its name, this is what selects loopback.
        "RAY_USAGE_STATS_ENABLED": "0",
    }
    with (
        mock.patch.dict(os.environ, environment),
        mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        mock.patch("ray._private.node.Node.start_api_server"),
        mock.patch("ray._private.node.Node.start_monitor"),
        mock.patch("ray._private.services.ConsolePopen", functools.partial(_start_process, agents)),
        tempfile.TemporaryDirectory(prefix="ray-", dir="/tmp") as folder,  # Short, for its socket paths.
        _session(
            meanwhile,
            address="local",
            num_cpus=cpus,
            num_gpus=gpus,
            include_dashboard=False,
            _system_config={"enable_metrics_collection": False, "worker_niceness": 0},
            _temp_dir=folder,
            _memory=psutil.virtual_memory().total,  # Ray would hold back a third for its objects.
        ),
    ):
        yield


def _start_process(agents: bool, command: list[str], **options: Any) -> subprocess.Popen[bytes]:
    """A signal to our process group would take the cluster away before the run could end in order."""
    is_raylet = any(word.startswith("--dashboard_agent_command=") for word in command)
    return subprocess.Popen(command + NO_AGENTS * (is_raylet and not agents), process_group=0, **options)


@contextlib.contextmanager
def joined(address: str) -> Iterator[None]:
    if host_and_port := re.fullmatch(r"\[?([^/]+?)\]?:(\d+)", address):
        try:  # Ray would keep trying for minutes.
            socket.create_connection((host_and_port[1], int(host_and_port[2])), timeout=10).close()
        except (OSError, OverflowError) as error:
            raise InputError(f"No Ray cluster answers at {address} ({error}). Check --address.") from error
    elif address != "auto":
        raise InputError(f"address must be HOST:PORT of a Ray head, or auto; got {address!r}.")
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(_session(lambda: None, address=address))
        except Exception as error:
            raise InputError(f"Can't join the Ray cluster at {address}: {error}") from error
        yield


@contextlib.contextmanager
def _session(meanwhile: Callable[[], object], **options: Any) -> Iterator[None]:
    """Ray starts on a thread of its own, where it leaves our signal handlers alone.

    That thread lives until the shutdown, because Linux ends Ray's processes with the thread that made them.
    """
    import ray

    with (
        # Under `uv run`, it would upload the current folder.
        mock.patch("ray._private.ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray's crash handler takes SIGTERM for a crash, and aborts the process three seconds later.
        mock.patch("ray._private.ray_constants.RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        # A run says in its own words what it has lost, and what it waits for.
        mock.patch("ray._private.worker.listen_error_messages", lambda *_: None),
        mock.patch("ray._private.ray_constants.AUTOSCALER_EVENTS", 0),
        ThreadPoolExecutor(1, "ray") as thread,
    ):
        try:
            # Any other job puts the current folder first on its workers' import path, be that a run folder.
            job = ray.job_config.JobConfig(_client_job=True)
            starting = thread.submit(ray.init, logging_level=logging.ERROR, job_config=job, **options)
            meanwhile()
            starting.result()
            yield
        finally:
            thread.submit(_shut_down).result()


def _shut_down() -> None:
    """Disconnect. Of a cluster that we started, also end the workers, which would linger."""
    import ray

    node: Any = ray._private.worker._global_node
    stragglers = []
    for raylet in node.all_processes.get("raylet", ()) if node else ():
        with contextlib.suppress(psutil.NoSuchProcess):
            stragglers += psutil.Process(raylet.process.pid).children(recursive=True)
    ray.shutdown()
    for process in stragglers:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
