"""Each operation's forward pass on other threads, streams and devices, and in a CUDA graph."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from support import attention
from support.calls import EVERYTHING, every_tensor, map_tensors, run
from support.cases import each_case, on, on_a_gpu, on_our_kernels
from support.operations import ATTENTION, ATTENTION_WITH_NORMS, FUNCTIONS
from support.paths import PLANNED
from support.runtime import (
    DELAY_CYCLES,
    assert_passes_in_a_fresh_process,
    assert_repeats_beside_a_busy_stream,
)

OUTPUTS = dict.fromkeys(FUNCTIONS, 776) | {"norm_linear": (776, 64)}
LARGE = on(ATTENTION, **attention.LARGE_BATCH) + [
    case
    for name, n in OUTPUTS.items()
    for case in on(name, m=20000, k=256, n=n, norm="layer", options=EVERYTHING)
]
on_each_kernel = each_case(on_our_kernels(LARGE))


@pytest.fixture
def call(case):
    with case.path.forced():
        yield case.make()


def check(case, results, call):
    torch.cuda.synchronize()
    case.operation.assert_results_match(results, call)


@on_each_kernel
def test_a_first_call_on_a_new_thread(case, call):
    run(call)  # Leaves cached blocks, so that the thread need not call CUDA.
    with ThreadPoolExecutor(1) as pool:
        check(case, pool.submit(run, call).result(), call)


@each_case(on_a_gpu(LARGE))
def test_a_delayed_producer_on_a_side_stream(case, call):
    late = map_tensors(torch.zeros_like, call)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        for target, source in zip(every_tensor(late), every_tensor(call), strict=True):
            target.copy_(source)
        results = run(late)
    check(case, results, call)


def parameters_from(case, call, x):
    """Arguments other than the input that come straight from `x`, the previous call's result."""
    if case.name in ATTENTION:
        keys = call["k"].shape
        k, v = x[-2 * keys[:2].numel() :].view(2, *keys)
        return {"k": k, "v": v, "pre_norm_bias": x[-1].flatten()}
    if "gate_weight" in call:
        return {"gate_bias": x[0], "down_bias": x[-1]}
    if case.name == "norm_linear":
        return {"weight": [x[:48], call["weight"]], "bias": [None, x[-1]], "norm_bias": x[0]}
    if case.name == "linear_norm":
        return {"bias": x[-1], "post_residual": x}
    if case.name == "linear_activation":
        return {"bias": x[-1]}
    return {"residual": x}


def square(name, paths, m):
    activation = None if name == "norm_linear" else "silu"
    gated = name != "mlp"  # With no norm, a gate would square the values in each call.
    return on(name, paths, m=m, k=512, n=512, norm="rms", gated=gated, activation=activation)


@each_case(
    on_our_kernels(on(ATTENTION_WITH_NORMS, **attention.LARGE_BATCH)),
    *[on_a_gpu(square(name, None, 4096)) for name in FUNCTIONS],
    *[square(name, [PLANNED], m) for name in FUNCTIONS for m in (50, 4096)],
)
def test_each_call_sees_all_of_the_one_before(case, call):
    name = case.operation.input

    def chain(between):
        x, seen = call[name], []
        for _ in range(20):
            *others, x = run(call | {name: x} | parameters_from(case, call, x))
            seen += others
            between()
        return torch.cat([*seen, x], dim=1)

    torch.cuda._sleep(DELAY_CYCLES)  # Lets the launches queue up.
    queued = chain(lambda: None)
    assert queued.isfinite().all()
    assert torch.equal(queued, chain(torch.cuda.synchronize))


@on_each_kernel
def test_results_repeat_on_two_streams_beside_a_busy_one(case, call):
    check(case, assert_repeats_beside_a_busy_stream(lambda: run(call)), call)


@on_each_kernel
def test_a_graph_replays_with_new_data_and_weights(case, call):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = run(call)
    for _ in range(3):
        for tensor in filter(torch.is_floating_point, every_tensor(call)):
            tensor.normal_()
        graph.replay()
        check(case, results, call)


@on_each_kernel
def test_a_call_on_a_device_that_is_not_current(case, call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    elsewhere = map_tensors(lambda tensor: tensor.to("cuda:1"), call)
    check(case, [result.to("cuda:0") for result in run(elsewhere)], call)
    assert torch.cuda.current_device() == 0


FIRST_USE = """
import torch
from support.attention import AttentionPath
from support.calls import run
from support.operations import OPERATIONS
from support.paths import Path
operation, path = OPERATIONS["{case.name}"], {case.path}
call = operation.make(path.device, **{case.settings})
leaf = call[operation.input].clone().requires_grad_()
graph = torch.cuda.CUDAGraph()
with path.forced(), torch.cuda.graph(graph):
    (output,) = run(call | {{operation.input: leaf}})
graph.replay()
output.backward(torch.ones_like(output), retain_graph=True)
assert leaf.grad.isfinite().all()
operation.assert_results_match([output.detach()], call)
upstream = operation.upstream_for(call)
grads = torch.autograd.grad(output, leaf, upstream)
operation.assert_gradients_match(grads, call, upstream, [operation.input])
"""


# A process takes seconds to start, so the chains of these operations are left out.
@each_case(
    on_a_gpu(on("linear_norm", m=128, k=256, n=256, norm="layer")),
    on_a_gpu(on("norm_linear", m=61, k=256, n=256, norm="layer")),
    on("flash_norm_attention", [attention.FUSED]),
)
def test_a_fresh_process_whose_first_call_is_captured_and_first_backward_ours(case):
    assert_passes_in_a_fresh_process(FIRST_USE.format(case=case))
