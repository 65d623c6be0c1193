import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from callboard.core.messages import Segment
from callboard.replay.rollout import Staging

LABELS = np.arange(18).reshape(3, 6)


def segment(envs, offset=0):
    """Every cell holds its own label, and each multiple of four is truncated."""
    cells = LABELS[:, envs] + offset
    cut = cells % 4 == 0
    return Segment(0, envs, cut[0], [cells], cells, cells, cells, ~cut, cut, cut, [cells[cut]])


@given(st.permutations(range(6)), st.permutations(range(3)))
def test_a_round_is_what_its_roster_names_however_it_was_split_and_whoever_came_first(envs, order):
    staging = Staging()
    roster = list(enumerate(sorted(envs[start:stop]) for start, stop in ((0, 1), (1, 4), (4, 6))))
    staging.cancel([7])
    for ticket in order:
        staging.add(ticket, [segment(roster[ticket][1])])
        staging.add(7, [segment(roster[ticket][1], offset=100)])  # From an actor that has been replaced.
    batch = staging.take(roster)
    assert batch.rewards.tolist() == LABELS.tolist()
    assert batch.final_observations[0].tolist() == [0, 4, 8, 12, 16]
    assert not staging.waiting


def test_what_a_round_leaves_of_a_ticket_waits_for_the_next():
    staging = Staging()
    staging.add(0, [segment([0, 1, 2]), segment([4])])
    assert staging.take([(0, [0, 2])]).final_observations[0].tolist() == [0, 8, 12]
    assert staging.take([(0, [1, 4])]).final_observations[0].tolist() == [4, 16]
    assert not staging.waiting


def test_the_buffer_s_process_loads_neither_torch_nor_gymnasium():
    code = "import sys, callboard.runtime.buffer_process, callboard.replay.shard\n"
    code += "print({'torch', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
