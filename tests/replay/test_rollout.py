import subprocess
import sys

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from callboard.core.messages import Segment
from callboard.replay.rollout import RolloutBuffer

LABELS = np.arange(18).reshape(3, 6)


def segment(round, start, stop):
    """Every cell holds its own label, and each multiple of four is truncated."""
    cells = LABELS[:, start:stop] + 100 * round
    cut = cells % 4 == 0
    return Segment(round, 0, start, [cells], cells, cells, cells, ~cut, cut, cut, [cells[cut]], [])


@given(st.permutations([(round, *envs) for round in (0, 1) for envs in ((0, 1), (1, 4), (4, 6))] * 2))
def test_neither_the_order_of_arrival_nor_a_repeat_changes_a_batch(arrivals):
    buffer, batches = RolloutBuffer(envs=6), []
    for arrival in arrivals:
        buffer.add(segment(*arrival))
        while buffer.settle(len(batches)):
            batches.append(buffer.take()[0])
    assert [batch.rewards.tolist() for batch in batches] == [LABELS.tolist(), (LABELS + 100).tolist()]
    assert batches[0].final_observations[0].tolist() == [0, 4, 8, 12, 16]
    assert not any(buffer.staged.values())


def test_the_buffer_s_process_loads_neither_torch_nor_gymnasium():
    code = "import sys, callboard.runtime.buffer_process, callboard.replay.shard\n"
    code += "print({'torch', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
