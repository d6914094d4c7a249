"""A training step on other threads and streams, and in a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support.calls import EVERYTHING, run
from support.gradients import (
    assert_equal,
    assert_gradients_accurate,
    correlated_upstream,
    forward,
    gradients,
    tensors_of,
)
from support.operations import OPERATIONS
from support.paths import CPU, PATHS, PLANNED, UNFUSED
from support.runtime import (
    DELAY_CYCLES,
    assert_passes_in_a_fresh_process,
    assert_repeats_beside_a_busy_stream,
)

pytestmark = pytest.mark.usefixtures("through_the_operators")

# The path of both passes, the operation, and its rows.
CASES = [
    *[
        pytest.param(*path.values, name, m, marks=path.marks, id=f"{path.id}-{name}-{m}")
        for path in (CPU, PLANNED, UNFUSED)
        for name, m in [
            ("norm", 6000),
            ("linear_norm", 6000),
            ("norm_linear", 6000),
            ("norm_linear", 50),
            ("norm_mlp", 50),
            ("gated_norm_mlp_regrouped", 6000),
            ("mlp_norm", 6000),
        ]
    ],
    *[
        pytest.param(*path.values, "linear_norm_linear", 6000, marks=path.marks, id=path.id)
        for path in PATHS
    ],
]
everywhere = pytest.mark.parametrize(("path", "name", "m"), CASES)
on_a_gpu = pytest.mark.parametrize(("path", "name", "m"), [case for case in CASES if case.marks])


@pytest.fixture
def make(path, name, m):
    """Makes a call and the gradients of its results."""

    def make():
        shape = (m // 10, 64, 136) if path.name == "cpu" else (m, 256, 776)
        call = OPERATIONS[name].make(
            path.device, *shape, norm="layer", options=EVERYTHING, activation="gelu"
        )
        return call, correlated_upstream(call)

    with path.forced(), path.forced(backward=True):
        yield make


@on_a_gpu
def test_the_same_gradients_on_two_streams_beside_a_busy_one(make):
    call, upstream = make()
    grads = assert_repeats_beside_a_busy_stream(lambda: gradients(run, call, upstream))
    assert_gradients_accurate(grads, call, upstream)


@on_a_gpu
def test_a_delayed_upstream_gradient_on_a_side_stream(make):
    call, upstream = make()
    late = [torch.zeros_like(grad) for grad in upstream]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        backward = forward(run, call)
        torch.cuda._sleep(DELAY_CYCLES)
        torch._foreach_copy_(late, upstream)
        grads = backward(late)
    torch.cuda.synchronize()
    assert_gradients_accurate(grads, call, upstream)


@everywhere
def test_a_backward_pass_is_the_first_call_on_a_new_thread(make):
    call, upstream = make()
    call |= {"activation": None} if "activation" in call else {}  # Its derivative would run first.
    wanted = ["x"]
    gradients(run, call, upstream, wanted)  # Leaves cached blocks, so that none is allocated.
    backward = forward(run, call, wanted)

    def on_this_thread():
        with torch.autograd.set_multithreading_enabled(False):
            return backward(upstream)

    with ThreadPoolExecutor(1) as pool:
        assert_gradients_accurate(pool.submit(on_this_thread).result(), call, upstream, wanted)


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
def test_a_graph_replays_a_whole_step_with_new_data_and_weights(make, path):
    call, upstream = make()
    names, rate = tensors_of(call), 2**-10

    def step():
        grads = gradients(run, call, upstream)
        for name, grad in zip(names, grads, strict=True):
            call[name] -= rate * grad
        return grads

    replay = captured(step, path.device)
    for _ in range(3):
        new_call, new_upstream = make()
        new = [new_call[name] for name in names]
        torch._foreach_copy_([*map(call.get, names), *upstream], [*new, *new_upstream])
        grads = replay()
        assert_gradients_accurate(grads, new_call, new_upstream)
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
