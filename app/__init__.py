"""Callboard: fast, repeatable actor-learner reinforcement learning on Ray.

The names in `__init__.pyi` load on first use, so `--help` is instant and a buffer never loads torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
