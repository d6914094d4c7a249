"""Threads, streams, graphs and devices."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import freenorm
from support import EVERYTHING, PATHS, assert_accurate, exact, make_call, map_tensors, unfused

pytestmark = pytest.mark.parametrize("path", PATHS[1:])

DELAY_CYCLES = 20_000_000


@pytest.fixture
def call(path):
    with path.forced():
        yield make_call("cuda", 20000, 256, 776, norm="layer", options=EVERYTHING)


def check(results, call):
    torch.cuda.synchronize()
    assert_accurate(results, exact(call), unfused(call))


def test_a_first_call_on_a_new_thread(call):
    freenorm.linear_norm(**call)  # Leaves cached blocks, so that the thread need not call CUDA.
    with ThreadPoolExecutor(1) as pool:
        check(pool.submit(freenorm.linear_norm, **call).result(), call)


def test_a_delayed_producer_on_a_side_stream(call):
    x = torch.zeros_like(call["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        results = freenorm.linear_norm(**call | {"x": x.copy_(call["x"])})
    check(results, call)


def test_each_call_sees_all_of_the_one_before(path):
    call = make_call("cuda", 4096, 512, 512, norm="rms")

    def chain(between):
        x = call["x"]
        for _ in range(20):
            x = freenorm.linear_norm(**call | {"x": x, "bias": x[-1], "post_residual": x})
            between()
        return x

    with path.forced():
        torch.cuda._sleep(DELAY_CYCLES)  # Lets the launches queue up.
        assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


def test_the_same_bits_on_two_streams_beside_a_busy_one(call):
    expected = freenorm.linear_norm(**call)
    busy, *streams = (torch.cuda.Stream() for _ in range(3))
    square = torch.randn(2048, 2048, device="cuda", dtype=torch.bfloat16)
    torch.cuda.synchronize()
    differences = []
    for run in range(200):
        with torch.cuda.stream(busy):
            square @ square
            torch.cuda._sleep(DELAY_CYCLES if run % 100 == 0 else 1)
        with torch.cuda.stream(streams[run % 2]):
            results = freenorm.linear_norm(**call)
            differences += [(a != b).any() for a, b in zip(results, expected, strict=True)]
    check(expected, call)
    assert not torch.stack(differences).any()


def test_a_graph_replays_with_new_data_and_weights(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = freenorm.linear_norm(**call)
    for _ in range(3):
        map_tensors(torch.Tensor.normal_, call)
        graph.replay()
        check(results, call)


def test_a_device_that_is_not_current(call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    elsewhere = map_tensors(lambda tensor: tensor.to("cuda:1"), call)
    check([result.to("cuda:0") for result in freenorm.linear_norm(**elsewhere)], call)
    assert torch.cuda.current_device() == 0


FIRST_USE = """
import torch, freenorm
from support import *
call = make_call("cuda", norm="rms")
graph = torch.cuda.CUDAGraph()
with {path}.forced(), torch.cuda.graph(graph):
    output = freenorm.linear_norm(**call | dict(x=call["x"].requires_grad_()))
graph.replay()
output.backward(torch.ones_like(output))
assert_accurate([output], exact(call), unfused(call))
assert call["x"].grad.isfinite().all()
"""


def test_a_fresh_process_whose_first_call_is_captured_and_first_backward_ours(path):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-c", FIRST_USE.format(path=path)]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert process.returncode == 0, process.stderr
