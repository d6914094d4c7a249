"""Each operation's training step on other threads, streams and devices, and in a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from support.attention import LARGE_BATCH
from support.calls import EVERYTHING, run
from support.cases import each_case, on, on_a_gpu, on_our_kernels
from support.gradients import (
    assert_equal,
    forward,
    gradients,
    results_and_gradients,
    tensors_of,
)
from support.operations import FUNCTIONS, MLPS, SHORT_KEYS
from support.paths import CPU, PATHS, PLANNED, TRAINING_PATHS, UNFUSED
from support.runtime import (
    DELAY_CYCLES,
    assert_passes_in_a_fresh_process,
    assert_repeats_beside_a_busy_stream,
)

pytestmark = pytest.mark.usefixtures("through_the_operators")

MANY, FEW = 6000, 50
ROWS = {name: [MANY] for name in FUNCTIONS} | {
    "norm_linear": [MANY, FEW],
    "norm_mlp": [FEW],
    "gated_norm_mlp_regrouped": [MANY],
}


def linear_cases(name, m):
    # Only in linear_norm_linear does one path fuse the norm in both passes.
    paths = PATHS if name == "linear_norm_linear" else [CPU, PLANNED, UNFUSED]
    settings = {"norm": "layer", "options": EVERYTHING, "activation": "gelu"}
    small = on(name, paths[:1], m=m // 10, k=64, n=136, **settings)
    return small + on(name, paths[1:], m=m, k=256, n=776, **settings)


# The long-KV kernels sum in any order unless told otherwise, and so have tests of their own.
CASES = on_our_kernels(on(SHORT_KEYS, **LARGE_BATCH)) + [
    case for name in ROWS for m in ROWS[name] for case in linear_cases(name, m)
]
everywhere, on_each_gpu_path = each_case(CASES), each_case(on_a_gpu(CASES))


@pytest.fixture
def make(case):
    """Makes a call and the gradients of its results."""

    def make():
        call = case.make()
        return call, case.operation.upstream_for(call)

    # Attention's backward pass inherits the forward pass's path.
    backward = nullcontext() if case.name in SHORT_KEYS else case.path.forced(backward=True)
    with case.path.forced(), backward:
        yield make


@on_each_gpu_path
def test_a_step_repeats_on_two_streams_beside_a_busy_one(case, make):
    call, upstream = make()
    found = assert_repeats_beside_a_busy_stream(lambda: results_and_gradients(run, call, upstream))
    case.operation.assert_results_match(found[: len(upstream)], call)
    case.operation.assert_gradients_match(found[len(upstream) :], call, upstream)
    assert_equal(found, case.step(call, upstream))


@on_each_gpu_path
def test_a_delayed_upstream_gradient_on_a_side_stream(case, make):
    call, upstream = make()
    late = [torch.zeros_like(grad) for grad in upstream]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        backward = forward(run, call)
        torch.cuda._sleep(DELAY_CYCLES)
        torch._foreach_copy_(late, upstream)
        grads = backward(late)
    torch.cuda.synchronize()
    case.operation.assert_gradients_match(grads, call, upstream)


@everywhere
def test_a_backward_pass_is_the_first_call_on_a_new_thread(case, make):
    call, upstream = make()
    if case.operation.has_activation:
        call["activation"] = None  # Its derivative would run first.
    wanted = [case.operation.input]
    gradients(run, call, upstream, wanted)  # Leaves cached blocks, so that none is allocated.
    backward = forward(run, call, wanted)

    def on_this_thread():
        with torch.autograd.set_multithreading_enabled(False):
            return backward(upstream)

    with ThreadPoolExecutor(1) as pool:
        grads = pool.submit(on_this_thread).result()
    case.operation.assert_gradients_match(grads, call, upstream, wanted)


def captured(step, device):
    """Returns a function that replays `step`. A CPU just runs it again."""
    if device == "cpu":
        return step
    step()  # PyTorch creates its cuBLAS handles on first use, which it cannot do in a capture.
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step()

    def replay():
        graph.replay()
        return results

    return replay


@everywhere
def test_a_graph_replays_a_whole_step_with_new_data_and_weights(case, make):
    call, upstream = make()
    names, rate = tensors_of(call), 2**-10

    def step():
        grads = gradients(run, call, upstream)
        for name, grad in zip(names, grads, strict=True):
            call[name] -= rate * grad
        return grads

    replay = captured(step, case.path.device)
    for _ in range(3):
        new_call, new_upstream = make()
        new = [new_call[name] for name in names]
        torch._foreach_copy_([*map(call.get, names), *upstream], [*new, *new_upstream])
        grads = replay()
        case.operation.assert_gradients_match(grads, new_call, new_upstream)
        updated = [tensor - rate * grad for tensor, grad in zip(new, grads, strict=True)]
        assert_equal([call[name] for name in names], updated)


# With no affine and no activation, the first thing that autograd's thread does is make tensor maps.
FIRST_BACKWARD = """
from support.gradients import *
from support.operations import OPERATIONS
from support.paths import Path
path = {path}
call = OPERATIONS["linear_norm_linear"].make(path.device, norm="layer")
upstream = correlated_upstream(call)
with path.forced(backward=True):
    grads = gradients(run, call, upstream)
assert_gradients_accurate(grads, call, upstream)
"""


@pytest.mark.parametrize("path", [CPU, PATHS[2]])
def test_a_fresh_process_whose_first_backward_kernel_is_the_fused_one(path):
    assert_passes_in_a_fresh_process(FIRST_BACKWARD.format(path=path))


# Only x is trained, so that nothing of PyTorch's runs before our kernels on autograd's thread.
FIRST_BACKWARD_OF_AN_MLP = """
from support.operations import OPERATIONS
from support.paths import BothPasses
operation, path = OPERATIONS["{case.name}"], {case.path}
operation.check_step(path, operation.make(path.device, **{case.settings}), ["x"])
"""
GATED = {"m": 600, "norm": "layer", "activation": "silu", "gated": True}


@each_case(on_a_gpu(on(MLPS, TRAINING_PATHS, **GATED)))
def test_a_fresh_process_whose_first_backward_node_is_an_mlp(case):
    assert_passes_in_a_fresh_process(FIRST_BACKWARD_OF_AN_MLP.format(case=case))


@each_case(on_a_gpu(on(FUNCTIONS, TRAINING_PATHS)))
def test_a_step_on_a_device_that_is_not_current(case):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    case.check_step(case.operation.make("cuda:1", **GATED, options=EVERYTHING))
    assert torch.cuda.current_device() == 0
