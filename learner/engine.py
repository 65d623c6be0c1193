"""The update engine: run an algorithm's pure step over many batches, eagerly, compiled or as a graph."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from callboard.core import machine
from callboard.core.errors import RunError
from callboard.core.experiment import Task
from callboard.core.interfaces import Compilation, Progress
from callboard.core.networks import has_bfloat16
from callboard.learner import compiler, cuda
from callboard.learner.batches import Batch, tensors

WORK_PER_THREAD, MOST_THREADS = 12_000_000, 8  # Work is rows times parameters.


class Result[State](NamedTuple):
    state: State
    metrics: dict[str, Tensor]  # Scalars.
    outputs: Mapping[str, Tensor] = {}  # Something for each sample.
    stop: Tensor | None = None  # True drops this update, and the rest of the round's.


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class Engine[State]:
    """Owns the state, a tree of tensors, and applies `step(state, batch, scheduled) -> Result` to it.

    The step sees fixed shapes and never branches on a tensor's value. A stop, or a metric that is not
    finite, sets a latch that turns that update and the later ones into no-ops. `finish_round` reads it, and
    checks the state before anything can be published. To do that in each update would take a second pass.
    """

    def __init__(
        self,
        step: Callable[[State, Batch, dict[str, Tensor]], Result[State]],
        state: State,
        example: Batch,
        scheduled: tuple[str, ...],
        task: Task,
        planned_updates: int,
    ) -> None:
        """`example` is one batch, for its shapes. `planned_updates` says whether compiling would pay."""
        self._step, self._scheduled = step, scheduled
        self._state, self._state_tree = pytree.tree_flatten(pytree.tree_map(_own_copy, state))
        self._example, self._batch_tree = pytree.tree_flatten(example)
        self._values = self._example[0].new_ones(len(scheduled), dtype=torch.float32)
        trial = step(state, example, dict(zip(scheduled, self._values, strict=True)))
        self._metrics, self._outputs = list(trial.metrics), list(trial.outputs)
        self._totals = self._values.new_zeros(len(self._metrics) + 1)  # The last one counts the updates.
        self._latch = torch.zeros_like(self._totals, dtype=torch.bool)  # The last one is the stop.
        self._own = [*self._state, self._totals, self._latch, self._values]  # Only ever changed in place.
        self._update: compiler.Program = self._guarded_step
        self._updates: compiler.Program = self._one_by_one
        self.compilation = self._compile(task, planned_updates)

    @property
    def state(self) -> State:
        """A copy."""
        state: State = pytree.tree_unflatten(map(_own_copy, self._state), self._state_tree)
        return state

    def state_dict(self) -> dict[str, Any]:
        """Between rounds, the totals and the latch are clear."""
        return {"state": self._state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        for own, value in zip(self._state, saved["state"], strict=True):
            own.copy_(value)

    def run(self, batches: Batch, scheduled: Mapping[str, float]) -> dict[str, Tensor]:
        """One update for each of `batches`, `[U, B, ...]`. Gives the steps' outputs, `[U, B, ...]`."""
        leaves = self._batch_tree.flatten_up_to(batches)
        for leaf, example in zip(leaves, self._example, strict=True):  # Compiled code would not check.
            if (leaf.shape[1:], leaf.dtype, leaf.device) != (example.shape, example.dtype, example.device):
                raise ValueError(
                    f"Batches of {leaf.dtype} {tuple(leaf.shape[1:])} on {leaf.device} don't match "
                    f"the example's {example.dtype} {tuple(example.shape)} on {example.device}."
                )
        values = np.array([scheduled[name] for name in self._scheduled], np.float32)
        self._values.copy_(tensors(values, self._values.device))
        return dict(zip(self._outputs, self._updates(leaves), strict=True))

    def finish_round(self) -> Progress:
        """The mean metrics of the updates that counted. The host waits for the device here: call it last."""
        is_finite = torch.stack([leaf.sum() for leaf in self._state]).isfinite().all()
        report = torch.cat([self._totals, self._latch, is_finite[None]])
        self._totals.zero_()
        self._latch.zero_()
        numbers, size = report.tolist(), len(self._metrics)
        totals, updates, latch = numbers[:size], numbers[size], numbers[size + 1 : -2]
        remedy = "Lower the learning rate, or look for huge rewards or observations."
        if not numbers[-1]:
            raise RunError(
                f"The round's new weights or gradients were not finite, and were not used. {remedy}"
            )
        if faults := [name for name, fault in zip(self._metrics, latch, strict=True) if fault]:
            raise RunError(
                f"Update {updates + 1:.0f} of the round was not finite in: {', '.join(faults)}. It was not "
                f"applied. {remedy}"
            )
        means = {name: total / updates for name, total in zip(self._metrics, totals, strict=True) if updates}
        return Progress(int(updates), means)

    def _compile(self, task: Task, planned_updates: int) -> Compilation:
        rows, parameters = len(self._example[0]), max(leaf.numel() for leaf in self._state)
        on_gpu, wanted = self._values.is_cuda, rows * parameters // WORK_PER_THREAD
        threads = task.threads or (1 if on_gpu else max(min(wanted, machine.cpus(), MOST_THREADS), 1))
        is_mixed = task.precision == "mixed" and has_bfloat16(self._values.device)
        eager = Compilation(False, "mixed" if is_mixed else "float32", threads)
        if not (compiler.pays(planned_updates, rows, parameters) if task.compile is None else task.compile):
            return eager
        inputs, dtype = self._own + self._example, torch.bfloat16 if is_mixed else torch.float32
        try:
            self._update = compiler.build(self._guarded_step, inputs, dtype, threads)
        except compiler.CannotCompile as error:
            return dataclasses.replace(eager, obstacle=str(error))
        if on_gpu:
            self._updates = cuda.Graph(self._update, self._own, self._example)
        return dataclasses.replace(eager, compiled=True)

    def _one_by_one(self, leaves: list[Tensor]) -> list[Tensor]:
        batches = zip(*(leaf.contiguous().unbind() for leaf in leaves), strict=True)
        outputs = [self._update([*self._own, *batch]) for batch in batches]
        return [torch.stack(each) for each in zip(*outputs, strict=True)]

    @torch.no_grad()
    def _guarded_step(self, inputs: list[Tensor]) -> list[Tensor]:
        """It writes the new state over the old, which so stays in the processor's cache."""
        old = inputs[: len(self._state)]
        totals, latch, values, *batch = inputs[len(old) :]
        result = self._step(
            pytree.tree_unflatten(old, self._state_tree),
            pytree.tree_unflatten(batch, self._batch_tree),
            dict(zip(self._scheduled, values.unbind(), strict=True)),
        )
        checked = torch.stack([*(result.metrics[name] for name in self._metrics), totals.new_ones(())])
        stop = latch.new_zeros(()) if result.stop is None else result.stop
        latched = torch.where(latch.any(), latch, torch.cat([~checked[:-1].isfinite(), stop[None]]))
        halted, new = latched.any(), [*self._state_tree.flatten_up_to(result.state), totals + checked]
        new = [torch.where(halted, *pair) for pair in zip([*old, totals], new, strict=True)]
        outputs = [result.outputs[name].detach().clone() for name in self._outputs]
        for own, value in zip(inputs, [*new, latched], strict=False):
            own.copy_(value)
        return outputs
