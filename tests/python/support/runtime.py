"""Runs code beside other work, or in a process of its own."""

import os
import subprocess
import sys

import torch

DELAY_CYCLES = 20_000_000
# Autograd's thread frees a graph after waking the caller, and aborts if Python is exiting by then.
# See https://github.com/pytorch/pytorch/issues/38228.
LET_AUTOGRAD_SETTLE = "\nimport time\ntime.sleep(0.2)"


def assert_repeats_beside_a_busy_stream(function):
    """Runs `function` 200 times on two streams. Returns the results that it always gave."""
    expected = function()
    busy, *streams = (torch.cuda.Stream() for _ in range(3))
    square = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    differences = []
    for index in range(200):
        with torch.cuda.stream(busy):
            square @ square
            torch.cuda._sleep(DELAY_CYCLES if index % 100 == 0 else 1)
        with torch.cuda.stream(streams[index % 2]):
            differences += [(a != b).any() for a, b in zip(function(), expected, strict=True)]
    torch.cuda.synchronize()
    assert not torch.stack(differences).any()
    return expected


def assert_passes_in_a_fresh_process(script, timeout=120):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", script + LET_AUTOGRAD_SETTLE]
    process = subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert process.returncode == 0, process.stderr
