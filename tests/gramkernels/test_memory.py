import random
import sys

import pytest
import torch

from gramkernels.memory import Arena, empty

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="an arena lends only on Linux")
LIKE, MIB = torch.empty(0), 1 << 18  # so many floats


def test_live_tensors_never_share_an_arenas_memory():
    draw, live = random.Random(0), {}
    with Arena(16 << 20).lending():
        for number in range(300):
            live[number] = empty(LIKE, (draw.randrange(1, 3 * MIB),)).fill_(number)[::97]
            if len(live) > 9:
                gone = draw.choice(list(live))
                assert (live.pop(gone) == gone).all()
    assert all((tensor == number).all() for number, tensor in live.items())


def test_freed_memory_is_lent_again_in_one_piece():
    with Arena(8 << 20).lending():
        parts = [empty(LIKE, (2, MIB)) for _ in range(4)]
        start, beyond = parts[0].data_ptr(), empty(LIKE, (MIB,))
        assert not 0 <= beyond.data_ptr() - start < 8 << 20
        for i in 1, 3, 0, 2:
            parts[i] = None
        assert empty(LIKE, (8, MIB)).data_ptr() == start
