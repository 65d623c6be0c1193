"""Start a run from an earlier policy.

A generator has no density, so PPO can't use it as it is. With its noise held at zero it is an ordinary
network, and that becomes the mean of a Gaussian: the greedy policy is the same to begin with.
"""

from typing import Any

import numpy as np

from callboard.core.errors import InputError
from callboard.core.experiment import Task
from callboard.core.networks import PolicyNetwork
from callboard.core.spaces import ActionMap, Leaf
from callboard.core.specs import PolicySpec

HEADS = {
    "distribution": "a distribution over actions",
    "action": "a generator of actions",
    "q": "Q-values",
    "dueling": "dueling Q-values",
}
SLACK = 0.05  # By this share of their range, bounds that came from a dataset may miss the environment's.


def inherited_settings(earlier: PolicySpec) -> dict[str, Any]:
    """What an algorithm's settings must be, where it has them, for its network to fit."""
    return {
        "hidden": earlier.hidden,
        "activation": earlier.activation,
        "normalise_observations": earlier.normalise,
        "dueling": earlier.head == "dueling",
    }


def refuse_misfit(earlier: PolicySpec, spec: PolicySpec) -> None:
    theirs, ours = earlier.spaces, spec.spaces
    layouts = [
        [(leaf.path, leaf.kind, leaf.shape, leaf.options) for leaf in each.features]
        for each in (theirs, ours)
    ]
    if layouts[0] != layouts[1] or not _alike(theirs.action, ours.action):
        raise InputError(f"The policy of --init-from has {theirs}. This run has {ours}.")
    if earlier.head != spec.head and (earlier.head, spec.head) != ("action", "distribution"):
        raise InputError(
            f"The policy of --init-from gives {HEADS[earlier.head]}, and this run needs {HEADS[spec.head]}."
        )
    for name, value in inherited_settings(spec).items():
        if value != (needed := inherited_settings(earlier)[name]):
            raise InputError(
                f"The policy of --init-from has {name} {needed}, and this run has {value}. Leave it unset."
            )


def start_from(network: PolicyNetwork, task: Task) -> None:
    """Give `network` the weights and normaliser of the task's initial policy, if it has one."""
    if task.initial is None:
        return
    (earlier, arrays), own = task.initial, network.arrays()
    arrays = dict(arrays)
    if earlier.noise != network.noise:  # Noise is the first layer's last columns.
        first = "trunk.layers.0.weight" if earlier.hidden else "head.weight"
        features = arrays[first][:, : arrays[first].shape[1] - earlier.noise]
        arrays[first] = np.pad(features, [(0, 0), (0, network.noise)])
    for name in sorted(arrays.keys() | {name for name in own if not name.startswith("distribution.")}):
        theirs, ours = (each[name].shape if name in each else "nothing" for each in (arrays, own))
        if theirs != ours:
            raise InputError(
                f"For {name}, the policy of --init-from has {theirs}, and this run {ours}. Give its "
                f"--encoder."
            )
    network.load(own | arrays)


def _alike(theirs: Leaf, ours: Leaf) -> bool:
    if (theirs.kind, theirs.size) != (ours.kind, ours.size):
        return False
    if ours.kind == "choice":
        return (theirs.low, theirs.high) == (ours.low, ours.high)
    first, second = ActionMap(theirs), ActionMap(ours)
    gaps = np.abs(first.centre - second.centre) + np.abs(first.scale - second.scale)
    return bool((first.bounded == second.bounded).all() and (gaps <= 2 * SLACK * second.scale).all())
