"""Sample slots in proportion to their weights, in time that grows with the logarithm of their number."""

import numba
import numpy as np

from callboard.core.spaces import Array

FAN_OUT = 8  # A node's children fill one cache line.


class SumTree:
    """A parent is summed afresh from its children at each change, so no rounding error builds up."""

    def __init__(self, slots: int) -> None:
        sizes = [-(-slots // FAN_OUT) * FAN_OUT]
        while sizes[0] > FAN_OUT:
            sizes.insert(0, -(-sizes[0] // FAN_OUT**2) * FAN_OUT)
        self._starts = np.cumsum([0, FAN_OUT, *sizes])  # Of each level in `_nodes`, from the root down.
        spare = np.zeros(self._starts[-1] + FAN_OUT)
        self._nodes = spare[-spare.ctypes.data % 64 // 8 :]
        self.weights = self._nodes[self._starts[-2] :][:slots]

    @property
    def total(self) -> float:
        return float(self._nodes[0])

    def set(self, slots: Array, weights: Array) -> None:
        """Of several weights for one slot, the last one stays."""
        _set(self._nodes, self._starts, slots, weights)

    def find(self, targets: Array) -> Array:
        """The slot in which the running sum of the weights passes each target. It never has weight 0."""
        slots: Array = _find(self._nodes, self._starts, targets)
        return slots


# Both go level by level over all slots, so that the processor can wait for many cache misses at once.


@numba.njit(cache=True)
def _set(nodes: Array, starts: Array, slots: Array, weights: Array) -> None:
    places = slots.copy()
    for i in range(len(places)):
        nodes[starts[-2] + places[i]] = weights[i]
    for level in range(len(starts) - 2, 0, -1):
        for i in range(len(places)):
            places[i] //= FAN_OUT
            first, total = starts[level] + places[i] * FAN_OUT, 0.0
            for child in range(FAN_OUT):
                total += nodes[first + child]
            nodes[starts[level - 1] + places[i]] = total


@numba.njit(cache=True)
def _find(nodes: Array, starts: Array, targets: Array) -> Array:
    places, left, begins = np.zeros(len(targets), np.int64), targets.copy(), np.zeros(FAN_OUT)
    for level in range(1, len(starts) - 1):
        children = nodes[starts[level] : starts[level + 1]].reshape(-1, FAN_OUT)
        for i in range(len(places)):
            weights, target, chosen, running = children[places[i]], left[i], 0, 0.0
            for child in range(1, FAN_OUT):  # Counting needs no branch, which would be mispredicted.
                begins[child] = running = running + weights[child - 1]
                chosen += running <= target
            while chosen and not weights[chosen]:  # Rounding can carry a target past the last weight.
                chosen -= 1
            places[i], left[i] = places[i] * FAN_OUT + chosen, target - begins[chosen]
    return places
