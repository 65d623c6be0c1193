"""The two kinds of failure that a user sees as a message rather than a traceback."""


class InputError(ValueError):
    """A setting, environment or file is unusable. The command line exits with 2."""


class RunError(RuntimeError):
    """Training or evaluation failed on the way. The command line exits with 1."""
