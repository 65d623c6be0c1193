"""What this machine has, and what a process's arithmetic depends on beyond the run's settings."""

import importlib.metadata
import os
import platform
import zlib
from pathlib import Path

import psutil
from numpy._core._multiarray_umath import __cpu_features__

CPU_QUOTA, MEMORY_LIMIT = Path("/sys/fs/cgroup/cpu.max"), Path("/sys/fs/cgroup/memory.max")


def cpus() -> int:
    """That this process may use, by its affinity and its container's quota."""
    quota, period = CPU_QUOTA.read_text().split() if CPU_QUOTA.exists() else ("max", "")
    allowed = len(os.sched_getaffinity(0))
    return allowed if quota == "max" else max(min(allowed, int(quota) // int(period)), 1)


def free_memory() -> int:
    """psutil does not know of a container's limit."""
    limit = MEMORY_LIMIT.read_text().strip() if MEMORY_LIMIT.exists() else "max"
    available = psutil.virtual_memory().available
    return available if limit == "max" else min(available, int(limit))


def processor() -> str:
    """The architecture with its instruction sets, by which the numerical libraries choose their kernels."""
    return " ".join([platform.machine(), *(name for name, present in __cpu_features__.items() if present)])


def fingerprint() -> str:
    """Processes that share this do the same arithmetic."""
    return f"{zlib.crc32(f'{processor()} {versions()}'.encode()):08x}"


def versions() -> dict[str, str]:
    libraries = {
        name: importlib.metadata.version(name) for name in ("callboard", "gymnasium", "numpy", "torch")
    }
    return {"python": platform.python_version(), **libraries}
