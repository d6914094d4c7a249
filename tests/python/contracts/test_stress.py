"""Many mixed calls on several threads and streams, beside other kernels: no hang, no changed bit.

`--launches` says how many.
"""

import pytest

from support.paths import as_hopper
from support.runtime import assert_passes_in_a_fresh_process
from support.stress import Worker, record


@pytest.mark.hopper
def test_mixed_calls_finish_with_the_same_bits(request):
    count = request.config.getoption("launches")
    # The process has its own watchdog.
    assert_passes_in_a_fresh_process(
        f"from support import stress; stress.main({count})", timeout=None
    )


def test_one_changed_bit_is_noticed():
    with as_hopper():
        launches = record("cpu", [1])
    launches[-1].expected[0].view(-1)[7] ^= 1
    worker = Worker(launches, seed=0)
    worker.repeat(len(launches))
    assert worker.changed() == {f"result 0 of {launches[-1].name}"}
