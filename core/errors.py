"""The failures that a user sees as a message, and the way to end a run early."""

import traceback


class InputError(ValueError):
    """A setting, environment or file is unusable. The command line exits with 2."""


class RunError(RuntimeError):
    """Training or evaluation failed on the way. The command line exits with 1."""


class LaneFault(RunError):
    """An environment raised, hung or gave something unusable."""

    def __init__(self, message: str, lane: int = 0) -> None:
        super().__init__(message)
        self.lane = lane  # Its first environment.


class Lost(RunError):
    """A process died or fell silent. Its work can be redone."""

    def __init__(self, message: str, process: int = -1) -> None:
        super().__init__(message)
        self.process = process  # Its number in the run.


class StopRun(Exception):
    """A callback raises this to end the run in order. `train` then returns as usual."""


def users_traceback(error: BaseException) -> str:
    """The traceback without Callboard's own frames. As text, it reads the same from any process."""
    report = traceback.TracebackException.from_exception(error)
    modules = [frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_tb(error.__traceback__)]
    ours = [module.partition(".")[0] in ("callboard", "contextlib", "importlib") for module in modules]
    report.stack[:] = [frame for frame, is_ours in zip(report.stack, ours, strict=True) if not is_ours]
    return "".join(report.format()).rstrip()
