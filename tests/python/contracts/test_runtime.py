"""Threads, streams, graphs and devices."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, VECTORS, make_call, make_pre_norm_call, map_tensors, run
from support.paths import PATHS, PRE_NORM_PATHS
from support.runtime import (
    DELAY_CYCLES,
    assert_passes_in_a_fresh_process,
    assert_repeats_beside_a_busy_stream,
)

pytestmark = pytest.mark.parametrize(
    ("path", "pre_norm"),
    [
        pytest.param(*each.values, pre_norm, marks=each.marks, id=f"{'pre_' * pre_norm}{each.id}")
        for pre_norm, paths in [(False, PATHS), (True, PRE_NORM_PATHS)]
        for each in paths[1:]
    ],
)


def rows(path, many):
    return 50 if path.name == "decode" else many


@pytest.fixture
def call(path, pre_norm):
    with path.forced():
        if pre_norm:
            yield make_pre_norm_call(
                "cuda", rows(path, 20000), 256, (776, 64), norm="layer", options=VECTORS
            )
        else:
            yield make_call("cuda", 20000, 256, 776, norm="layer", options=EVERYTHING)


def check(results, call):
    torch.cuda.synchronize()
    assert_accurate(results, exact(call), unfused(call))


def test_a_first_call_on_a_new_thread(call):
    run(call)  # Leaves cached blocks, so that the thread need not call CUDA.
    with ThreadPoolExecutor(1) as pool:
        check(pool.submit(run, call).result(), call)


def test_a_delayed_producer_on_a_side_stream(call):
    x = torch.zeros_like(call["x"])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        results = run(call | {"x": x.copy_(call["x"])})
    check(results, call)


def test_each_call_sees_all_of_the_one_before(path, pre_norm):
    make = make_pre_norm_call if pre_norm else make_call
    call = make("cuda", rows(path, 4096), 512, 512, norm="rms")

    def chain(between):
        x, seen = call["x"], []
        for _ in range(20):
            if pre_norm:  # The weights too come straight from the call before.
                weights = {"weight": [x[:48], call["weight"]], "bias": [None, x[-1]]}
                scores, x = run(call | weights | {"x": x, "norm_bias": x[0]})
                seen.append(scores)
            else:
                (x,) = run(call | {"x": x, "bias": x[-1], "post_residual": x})
            between()
        return torch.cat([*seen, x], dim=1)

    with path.forced():
        torch.cuda._sleep(DELAY_CYCLES)  # Lets the launches queue up.
        assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


def test_the_same_bits_on_two_streams_beside_a_busy_one(call):
    check(assert_repeats_beside_a_busy_stream(lambda: run(call)), call)


def test_a_graph_replays_with_new_data_and_weights(call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(call)
    for _ in range(3):
        map_tensors(torch.Tensor.normal_, call)
        graph.replay()
        check(results, call)


def test_a_device_that_is_not_current(call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    elsewhere = map_tensors(lambda tensor: tensor.to("cuda:1"), call)
    check([result.to("cuda:0") for result in run(elsewhere)], call)
    assert torch.cuda.current_device() == 0


FIRST_USE = """
import torch
from support.baselines import assert_accurate, exact, unfused
from support.paths import Path
from support.calls import *
call = (make_pre_norm_call if {pre_norm} else make_call)("cuda", norm="layer")
graph = torch.cuda.CUDAGraph()
with {path}.forced(), torch.cuda.graph(graph):
    (output,) = run(call | dict(x=call["x"].requires_grad_()))
graph.replay()
output.backward(torch.ones_like(output))
assert_accurate([output], exact(call), unfused(call))
assert call["x"].grad.isfinite().all()
"""


def test_a_fresh_process_whose_first_call_is_captured_and_first_backward_ours(path, pre_norm):
    assert_passes_in_a_fresh_process(FIRST_USE.format(path=path, pre_norm=pre_norm))
