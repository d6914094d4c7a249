"""Each family finishes, with the same bits, beside a kernel that holds SMs until it has."""

import importlib
import time
from functools import cache
from pathlib import Path

import pytest
import torch

from support.families import ATTENTION, FAMILIES, GEMMS, Step, each_family

pytestmark = pytest.mark.hopper

LIMIT_NANOSECONDS = 2_000_000_000
HARDWARE_QUEUES = 8


class Holder:
    """The benchmark's neighbour, with a stream whose kernels do not queue up behind it."""

    def __init__(self, neighbours, sms):
        self._neighbours = neighbours
        # This also loads the kernel that sets the flag. Loading it later might wait for the holder.
        self._release = torch.empty(1, dtype=torch.int32, device="cuda").fill_(1)
        self._states = torch.zeros(sms, dtype=torch.int32, pin_memory=True)
        addresses = self._release.data_ptr(), self._states.data_ptr()
        self._start = neighbours.spinning_neighbour(sms, LIMIT_NANOSECONDS, addresses)
        self.stream = self._independent_stream()

    def _independent_stream(self):
        """Streams that share a hardware queue may wait for each other."""
        torch.cuda._sleep(1)
        for _ in range(HARDWARE_QUEUES):
            with torch.cuda.stream(stream := torch.cuda.Stream()):
                self.beside(lambda: [torch.cuda._sleep(1) for _ in range(3)])
            if self.was_released():
                return stream
        pytest.fail("no stream runs beside the holder")

    def beside(self, function):
        """Calls `function` once every CTA of the holder runs, and releases them after its work."""
        torch.cuda.synchronize()
        self._release.fill_(0)
        self._states.zero_()
        torch.cuda.synchronize()
        self._start()
        try:
            deadline = time.monotonic() + 20
            while not self._states.all():
                assert time.monotonic() < deadline, "the holder did not start"
            return function()
        finally:
            self._release.fill_(1)
            torch.cuda.synchronize()

    def was_released(self):
        return set(self._states.tolist()) == {self._neighbours.RELEASED}


@cache
def holder_of(sms):
    pytest.importorskip("cupy")
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
        return Holder(importlib.import_module("neighbours"), sms)


@each_family
def test_a_step_launches_its_family(name):
    Step(FAMILIES[name]).assert_launches_its_kernels()


@pytest.mark.parametrize(
    ("name", "sms"), [(name, 16) for name in FAMILIES] + [(name, 64) for name in GEMMS | ATTENTION]
)
def test_a_step_finishes_while_sms_are_held(name, sms):
    holder = holder_of(sms)
    with torch.cuda.stream(holder.stream):
        step = Step(FAMILIES[name])
        # After this, every kernel is loaded and the allocator need not call the driver.
        with step.with_other_values():
            step()
            step()
        results = holder.beside(step)
        assert holder.was_released(), "the holder timed out, so the step waited for it"
        step.assert_same(results)
