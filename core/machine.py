"""What a process's arithmetic depends on, beyond the run's settings."""

import importlib.metadata
import platform
import zlib

from numpy._core._multiarray_umath import __cpu_features__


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
