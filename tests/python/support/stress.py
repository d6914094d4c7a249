"""Repeats the operators' calls of the kernel tour on several threads and streams at once.

A forced path holds for every thread, so the calls are recorded first, each with its own request.
"""

import faulthandler
import random
from concurrent.futures import ThreadPoolExecutor

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from support import kernel_tour
from support.calls import map_tensors
from support.runtime import DELAY_CYCLES

THREADS = 4
BURST = 40  # Calls by each thread in a round. Their kernels fit the queue of a stream that waits.
WHOLE_GPU = 14  # A scale at which the tour has a tile for each SM.
WATCHDOG_SECONDS = 30


class Launch:
    """One call of an operator, which remembers the bits that it first gave."""

    def __init__(self, name, operator, arguments):
        self.name, self._operator, self._arguments = name, operator, arguments
        # Unless it is told otherwise, this operator adds up its first result in any order.
        is_unordered = "attention_backward" in operator.name() and not arguments[-1]
        self._first_compared = int(is_unordered)
        self.expected = self.bits()

    def bits(self):
        results = tree_leaves(self._operator(*self._arguments))[self._first_compared :]
        return [result.view(torch.int16) for result in results if result is not None]


class _Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "freenorm":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def record(device, scales):
    launches = []
    for scale in scales:
        for name, step in kernel_tour.steps(device, scale).items():
            with _Recorder() as recorder:
                step()
            launches += [
                Launch(
                    f"{it.name()} in {name} x{scale}", it, map_tensors(torch.Tensor.detach, args)
                )
                for it, args in recorder.calls
            ]
    return launches


class Worker:
    """Gathers the bits that differ on the device, so that nothing waits until the end."""

    def __init__(self, launches, seed):
        self._draw = random.Random(seed)
        self._changes = {each: [*map(torch.zeros_like, each.expected)] for each in launches}
        self._queue = []

    def repeat(self, count):
        for _ in range(count):
            if not self._queue:
                self._queue = self._draw.sample([*self._changes], len(self._changes))
            launch = self._queue.pop()
            for changes, bits, expected in zip(
                self._changes[launch], launch.bits(), launch.expected, strict=True
            ):
                changes |= bits ^ expected

    def changed(self):
        return {
            f"result {index} of {launch.name}"
            for launch, results in self._changes.items()
            for index, changes in enumerate(results)
            if changes.any()
        }


def _hold_back_then_occupy(busy, streams, square):
    """The streams' work queues up, and then starts together with other kernels that want the SMs.

    Otherwise the host is too slow for two calls ever to meet on the GPU.
    """
    with torch.cuda.stream(busy):
        torch.cuda._sleep(DELAY_CYCLES)
        for stream in streams:
            stream.wait_stream(busy)
        for _ in range(4):
            square @ square  # Takes every SM.
            torch.cuda._sleep(DELAY_CYCLES // 40)  # Takes part of one.


def main(count):
    """Needs a process of its own, which the watchdog ends with every thread's traceback."""
    torch.manual_seed(0)
    faulthandler.dump_traceback_later(2 * WATCHDOG_SECONDS, exit=True)
    launches = record("cuda", (1, WHOLE_GPU))
    workers = [Worker(launches, seed) for seed in range(THREADS)]
    busy, *streams = (torch.cuda.Stream() for _ in range(1 + THREADS))
    square = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()

    def burst(worker, stream):
        with torch.cuda.stream(stream):
            worker.repeat(BURST)

    with ThreadPoolExecutor(THREADS) as pool:
        for index, _ in enumerate(range(0, count, THREADS * BURST)):
            faulthandler.dump_traceback_later(WATCHDOG_SECONDS, exit=True)
            _hold_back_then_occupy(busy, streams, square)
            list(pool.map(burst, workers, streams))
            if index % 50 == 49:  # Bounds the work that the watchdog must allow for.
                torch.cuda.synchronize()
    torch.cuda.synchronize()
    changed = set().union(*(worker.changed() for worker in workers))
    faulthandler.cancel_dump_traceback_later()
    assert not changed, "bits changed in:\n" + "\n".join(sorted(changed))
