"""The update engine: run an algorithm's pure step over many batches, eagerly or compiled whole."""

from collections.abc import Callable, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from callboard.core.errors import RunError
from callboard.core.interfaces import Compilation, Progress
from callboard.learner import compiler, products

State = TypeVar("State")
Batch = dict[str, Any]  # Tensors, or lists of them, each `[B, ...]`. Noise is one more entry.


class Result(NamedTuple, Generic[State]):
    state: State
    metrics: dict[str, Tensor]  # Scalars.
    outputs: Mapping[str, Tensor] = {}  # Something for each sample.
    stop: Tensor | None = None  # True drops this update, and the rest of the round's.


def _own_copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


class Engine(Generic[State]):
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
        *,
        compile: bool | None,
        planned_updates: int,
        precision: str = "float32",
    ) -> None:
        """`example` is one batch, for its shapes. With `compile` None, `planned_updates` decides."""
        self._step, self._scheduled = step, scheduled
        self._state, self._state_tree = pytree.tree_flatten(pytree.tree_map(_own_copy, state))
        self._example, self._batch_tree = pytree.tree_flatten(example)
        values = self._example[0].new_ones(len(scheduled), dtype=torch.float32)
        trial = step(state, example, dict(zip(scheduled, values, strict=True)))
        self._metrics, self._outputs = list(trial.metrics), list(trial.outputs)
        self._totals = values.new_zeros(len(self._metrics) + 1)  # The last one counts the updates.
        self._latch = values.new_zeros(len(self._metrics) + 1, dtype=torch.bool)  # The last one is the stop.

        self._update: compiler.Program = self._guarded_step
        self.compilation = Compilation(False)
        if compile is None:
            compile = compiler.pays(
                planned_updates, len(self._example[0]), max(leaf.numel() for leaf in self._state)
            )
        if compile:
            inputs = [*self._state, self._totals, self._latch, values, *self._example]
            is_mixed = precision == "mixed" and values.is_cpu and products.has_bfloat16()
            try:
                self._update = compiler.build(
                    self._guarded_step,
                    inputs,
                    len(self._state) + 2,
                    torch.bfloat16 if is_mixed else torch.float32,
                )
                self.compilation = Compilation(True, precision="mixed" if is_mixed else "float32")
            except compiler.CannotCompile as error:
                self.compilation = Compilation(False, str(error))

    @property
    def state(self) -> State:
        """A copy, since a compiled step writes over its own."""
        state: State = pytree.tree_unflatten(map(_own_copy, self._state), self._state_tree)
        return state

    def state_dict(self) -> dict[str, Any]:
        """Between rounds, the totals and the latch are clear."""
        return {"state": self._state}

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self._state = saved["state"]

    def run(self, batches: Batch, scheduled: Mapping[str, float]) -> dict[str, Tensor]:
        """One update for each of `batches`, `[U, B, ...]`. Gives the steps' outputs, `[U, B, ...]`."""
        leaves = self._batch_tree.flatten_up_to(batches)
        for leaf, example in zip(leaves, self._example, strict=True):  # Compiled code would not check.
            if (leaf.shape[1:], leaf.dtype, leaf.device) != (example.shape, example.dtype, example.device):
                raise ValueError(
                    f"Batches of {leaf.dtype} {tuple(leaf.shape[1:])} on {leaf.device} don't match "
                    f"the example's {example.dtype} {tuple(example.shape)} on {example.device}."
                )
        values = self._totals.new_tensor([scheduled[name] for name in self._scheduled])
        carried, outputs = [*self._state, self._totals, self._latch], []
        size = len(carried)
        for batch in zip(*(leaf.contiguous().unbind() for leaf in leaves), strict=True):
            results = self._update([*carried, values, *batch])
            carried = results[:size]
            outputs.append(results[size:])
        *self._state, self._totals, self._latch = carried
        return {
            name: torch.stack([each[index] for each in outputs]) for index, name in enumerate(self._outputs)
        }

    def finish_round(self) -> Progress:
        """The mean metrics of the updates that counted. This is where the host waits for the device."""
        *totals, updates = self._totals.tolist()
        faults = [name for name, fault in zip(self._metrics, self._latch.tolist(), strict=False) if fault]
        self._totals, self._latch = torch.zeros_like(self._totals), torch.zeros_like(self._latch)
        remedy = "Lower the learning rate, or look for huge rewards or observations."
        if not torch.stack([leaf.sum() for leaf in self._state]).isfinite().all():
            raise RunError(
                f"The round's new weights or gradients were not finite, and were not used. {remedy}"
            )
        if faults:
            raise RunError(
                f"Update {updates + 1:.0f} of the round was not finite in: {', '.join(faults)}. It was not "
                f"applied. {remedy}"
            )
        means = {name: total / updates for name, total in zip(self._metrics, totals, strict=True) if updates}
        return Progress(int(updates), means)

    @torch.no_grad()
    def _guarded_step(self, inputs: list[Tensor]) -> list[Tensor]:
        old = inputs[: len(self._state)]
        totals, latch, values, *batch = inputs[len(old) :]
        result = self._step(
            pytree.tree_unflatten(old, self._state_tree),
            pytree.tree_unflatten(batch, self._batch_tree),
            dict(zip(self._scheduled, values.unbind(), strict=True)),
        )
        new = self._state_tree.flatten_up_to(result.state)
        metrics = [result.metrics[name] for name in self._metrics]
        checked = torch.stack([*metrics, totals.new_ones(())])
        stop = latch.new_zeros(()) if result.stop is None else result.stop
        latch = torch.where(latch.any(), latch, torch.cat([~checked[:-1].isfinite(), stop[None]]))
        halted = latch.any()
        return [
            *(torch.where(halted, before, after) for before, after in zip(old, new, strict=True)),
            torch.where(halted, totals, totals + checked),
            latch,
            *(result.outputs[name].detach() for name in self._outputs),
        ]
