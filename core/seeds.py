"""Every random stream of a run, derived from its seed, a purpose and an index."""

from enum import IntEnum

import numpy as np


class Stream(IntEnum):
    ENVIRONMENTS = 0
    EVALUATION = 1
    ACTIONS = 2
    NETWORK = 3
    UPDATES = 4
    SAMPLING = 5
    EVALUATION_ACTIONS = 6


def generator(seed: int, stream: Stream, index: int = 0) -> np.random.Generator:
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(int(stream), index)))


def environment_seed(seed: int, env: int, *, evaluation: bool = False) -> int:
    """The seed of environment number `env`.

    A native vector gives its members consecutive seeds, so a run's seeds are one consecutive block that
    starts at a random place. Training and evaluation use separate halves of the 31 bits that Atari accepts.
    """
    stream = Stream.EVALUATION if evaluation else Stream.ENVIRONMENTS
    return int(generator(seed, stream).integers(2**30 - 2**20)) + env + evaluation * 2**30
