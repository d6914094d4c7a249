"""Threads, streams, graphs, devices and memory."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from freenorm._bench.memory import peak_bytes
from support.attention import (
    AFFINE,
    FUSED,
    TENSORS,
    TRANSPORTS,
    UNFUSED,
    assert_gradients_match,
    assert_matches,
    captured,
    make_call,
    nested,
    offsets_of,
    on_paths,
    step,
    upstream_for,
)
from support.calls import map_tensors, run, without
from support.gradients import assert_equal, forward
from support.runtime import (
    DELAY_CYCLES,
    assert_passes_in_a_fresh_process,
    assert_repeats_beside_a_busy_stream,
)

on_a_gpu = on_paths(UNFUSED, *TRANSPORTS)
fused = on_paths(*TRANSPORTS)

LENGTHS = (1, 127, 12000, 129, 0, 7743)
OTHER_LENGTHS = [(9000, 0, 0, 3, 64, 10933), (0, 0, 0, 0, 0, 0), (5, 6, 7, 8, 9, 10), LENGTHS]


@pytest.fixture
def call(path):
    with path.forced():
        yield make_call(path.device, LENGTHS, heads=3, affine=AFFINE)


def check(results, call):
    torch.cuda.synchronize()
    assert_matches(results, call)


@fused
def test_a_first_call_on_a_new_thread(call):
    run(call)  # Leaves cached blocks, so that the thread need not call CUDA.
    with ThreadPoolExecutor(1) as pool:
        check(pool.submit(run, call).result(), call)


@on_a_gpu
def test_a_delayed_producer_on_a_side_stream(call):
    late = {name: torch.zeros_like(call[name]) for name in (*TENSORS, "cu_seqlens_q")}
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(DELAY_CYCLES)
        results = run(call | {name: tensor.copy_(call[name]) for name, tensor in late.items()})
    check(results, call)


@fused
def test_each_call_sees_all_of_the_one_before(call):
    def chain(between):
        q = call["q"]
        for _ in range(10):
            k, v = q[-2 * 6 * 128 :].view(2, 6, 128, 3, 128)
            (q,) = run(call | {"q": q, "k": k, "v": v, "pre_norm_bias": q[-1].flatten()})
            between()
        return q

    torch.cuda._sleep(DELAY_CYCLES)  # Lets the launches queue up.
    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


@fused
def test_the_same_bits_on_two_streams_beside_a_busy_one(call):
    check(assert_repeats_beside_a_busy_stream(lambda: run(call)), call)


@fused
def test_gradients_have_the_same_bits_too(path, call):
    upstream = upstream_for(call)
    output, *grads = assert_repeats_beside_a_busy_stream(lambda: step(call, upstream))
    check([output], call)
    assert_equal(grads, path.gradients(call, upstream))
    assert_gradients_match(grads, call, upstream)


@fused
def test_each_backward_pass_sees_all_of_a_delayed_one_before(call):
    def chain(between):
        q, grad = call["q"].detach().requires_grad_(), call["q"]
        output = run(call | {"q": q})
        torch.cuda._sleep(DELAY_CYCLES)  # Lets the launches queue up.
        for _ in range(10):
            (grad,) = torch.autograd.grad(output, q, grad, retain_graph=True)
            between()
        return grad

    expected = chain(torch.cuda.synchronize)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert torch.equal(chain(lambda: None), expected)


@on_a_gpu
def test_a_graph_replays_with_new_data_and_offsets(path, call):
    upstream = upstream_for(call)
    graph, results = captured(lambda: step(call, upstream))
    for lengths in OTHER_LENGTHS:
        for name in TENSORS:
            call[name].normal_()
        call["cu_seqlens_q"].copy_(offsets_of(lengths, path.device))
        graph.replay()
        check(results[:1], call)
        assert_equal(results, step(call, upstream))


@on_paths(UNFUSED)
def test_a_graph_replays_with_new_key_offsets(path):
    options = {"activation": "softmax", "window": (9, 2), "key_heads": 1}
    call = make_call(path.device, (5, 0, 40), keys=(30, 4, 11), **options)
    graph, results = captured(lambda: run(call))
    call["cu_seqlens_q"].copy_(offsets_of((20, 20, 3), path.device))
    call["cu_seqlens_k"].copy_(offsets_of((0, 25, 17), path.device))
    graph.replay()
    check(results, call)


@on_paths(UNFUSED, FUSED)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_nested_q_does_not_wait_for_the_gpu(call):
    q = nested(call["q"], call["cu_seqlens_q"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        (output,) = run(without(call, "cu_seqlens_q") | {"q": q})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check([output.values()], call)


@fused
def test_a_device_that_is_not_current(call):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    elsewhere = map_tensors(lambda tensor: tensor.to("cuda:1"), call)
    check([result.to("cuda:0") for result in run(elsewhere)], call)
    assert torch.cuda.current_device() == 0


@fused
@pytest.mark.parametrize("layout", ["packed", "projection", "heads_first"])
def test_neither_pass_has_a_temporary_like_q(path, layout):
    dense = (4, 20000) if layout == "heads_first" else None
    call = make_call(path.device, (20000,) * 4, dense=dense, heads=4, affine=AFFINE)
    q = call["q"]
    if layout == "projection":
        q = torch.stack([q, q], 1)[:, 1]
    if layout == "heads_first":
        q = q.transpose(1, 2).contiguous().transpose(1, 2)
    call["q"] = q
    with path.forced():
        assert peak_bytes(lambda: run(call)) < 1.25 * q.nbytes
        assert peak_bytes(lambda: forward(run, call, TENSORS)) < 2.25 * q.nbytes
        backward = forward(run, call, TENSORS)
    # Beside q's gradient, each SM has room for the parts of its two split sequences.
    workspace = torch.cuda.get_device_properties().multi_processor_count * 2 * 2 * 128 * 128 * 4
    assert peak_bytes(lambda: backward([q])) < 1.25 * q.nbytes + workspace


@on_paths(UNFUSED)
def test_pytorchs_operators_do_not_pad_to_the_longest_sequence(path):
    call = make_call(path.device, (100000,) + (1,) * 200)
    assert peak_bytes(lambda: path.run(call)) < 64 * call["q"].nbytes


FIRST_USE = """
import torch
from support.attention import *
call = make_call("cuda")
q = call["q"].clone().requires_grad_()
graph = torch.cuda.CUDAGraph()
with {path}.forced(), torch.cuda.graph(graph):
    (output,) = run(call | dict(q=q))
graph.replay()
upstream = upstream_for(call)
output.backward(upstream)
assert_matches([output.detach()], call)
assert_gradients_match([q.grad], call, upstream, ["q"])
"""


@on_paths(FUSED)
def test_a_fresh_process_whose_first_call_is_captured_and_first_backward_ours(path):
    assert_passes_in_a_fresh_process(FIRST_USE.format(path=path))
