"""How much a buffer holds and hands out, and which settings could never work."""

import functools
import math
from fractions import Fraction

from callboard.core.errors import InputError
from callboard.core.experiment import Task
from callboard.core.spaces import Spaces
from callboard.core.specs import BufferSpec, DemonstrationSpec, ReplaySpec, RolloutSpec
from callboard.replay.loading import stored

MAX_ROUND_BYTES = 2 * 2**30  # A round travels as one frame, and msgpack ends at 4 GiB.
REPLY_BYTES = 16 * 2**20
MOST_OFFLINE_UPDATES = 100  # In a round.
SLOT_BYTES = 15  # A reward, an ending, and a weight with its share of the sum tree.


def rows(spec: ReplaySpec, task: Task) -> int:
    """Steps that replay holds of each environment."""
    return -(-spec.capacity // task.envs)


def round_length(spec: BufferSpec, task: Task) -> int:
    """The most steps that a round takes, or with a dataset its updates."""
    if isinstance(spec, DemonstrationSpec):
        return min(batches_per_reply(task.spaces, spec.batch_size), MOST_OFFLINE_UPDATES)
    return spec.steps * task.envs


def shard_bytes(spec: BufferSpec, task: Task) -> int:
    """The memory of the largest shard when it is full. A rollout buffer holds too little to count."""
    if isinstance(spec, DemonstrationSpec):
        row = sum(stored(leaf).bytes for leaf in task.spaces.features) + task.spaces.blank_actions(1).nbytes
        return task.demonstrations * row
    if not isinstance(spec, ReplaySpec):
        return 0
    leaves = zip(task.spaces.observation, task.stack_axes, strict=True)
    frames = sum(1 + leaf.bytes // (1 if axis is None else leaf.shape[axis]) for leaf, axis in leaves)
    slots = rows(spec, task) * -(-task.envs // spec.shards)
    return slots * (frames + task.spaces.blank_actions(1).nbytes + SLOT_BYTES)


def batches_after(spec: ReplaySpec, steps: int) -> int:
    ratio = _fraction(spec.updates_per_step)
    return max(steps - spec.warmup, 0) * ratio.numerator // ratio.denominator


def batches_per_reply(spaces: Spaces, observations_per_batch: int) -> int:
    """A choice counts as the one-hot vector that the learner turns it into."""
    row = sum(4 * sum(leaf.options) if leaf.kind == "choice" else leaf.bytes for leaf in spaces.observation)
    return max(REPLY_BYTES // ((row + spaces.action.bytes + 32) * observations_per_batch), 1)


def refuse_unworkable(spec: BufferSpec, task: Task) -> None:
    row = sum(leaf.bytes for leaf in (*task.spaces.observation, task.spaces.action)) + 16
    flag = "--max-episode-steps" if spec.whole_episodes else "--rollout-steps"
    _refuse_large("A round", row * task.envs * spec.steps, f"--envs or {flag}")
    if not isinstance(spec, RolloutSpec):
        _refuse_large("A batch", 2 * row * spec.batch_size, "--batch-size")
    if not isinstance(spec, ReplaySpec):
        return
    if spec.warmup > spec.capacity:
        raise InputError(
            f"A warm-up of {spec.warmup:,} steps does not fit a capacity of {spec.capacity:,}. "
            "Lower --warmup, or raise --capacity."
        )
    if spec.steps > rows(spec, task):
        raise InputError(
            f"A round of {spec.steps * task.envs:,} steps does not fit a capacity of {spec.capacity:,}. "
            "Lower --envs or --rollout-steps, or raise --capacity."
        )
    if spec.shards > task.envs:
        raise InputError(f"{spec.shards} shards need an environment each. Raise --envs from {task.envs}.")
    in_rounds = math.ceil(task.steps / (spec.steps * task.envs)) * spec.steps * task.envs
    if not batches_after(spec, in_rounds):
        raise InputError(
            f"A run of {task.steps:,} steps would end before its first update. "
            f"Raise --steps or --updates-per-step, or lower --warmup from {spec.warmup:,}."
        )


def _refuse_large(what: str, size: int, flags: str) -> None:
    if size > MAX_ROUND_BYTES:
        raise InputError(
            f"{what} would hold {size / 2**30:,.1f} GiB, and the limit is {MAX_ROUND_BYTES // 2**30} GiB. "
            f"Lower {flags}."
        )


@functools.cache
def _fraction(ratio: float) -> Fraction:
    """The fraction that the user meant by a float such as 0.1."""
    return Fraction(ratio).limit_denominator(10**9)
