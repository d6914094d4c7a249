"""Attention's offsets in CUDA graphs and nested tensors, and its chained backward passes."""

import pytest
import torch

from support.attention import (
    FUSED,
    LARGE_BATCH,
    PORTABLE,
    TENSORS,
    TRANSPORTS,
    UNFUSED,
    assert_matches,
    captured,
    make_call,
    nested,
    offsets_of,
    on_paths,
    step,
    upstream_for,
)
from support.calls import run, without
from support.gradients import assert_equal
from support.runtime import (
    DELAY_CYCLES,
)

on_a_gpu = on_paths(UNFUSED, *TRANSPORTS, PORTABLE)
fused = on_paths(*TRANSPORTS, PORTABLE)

OTHER_LENGTHS = [
    (9000, 0, 0, 3, 64, 10933),
    (0, 0, 0, 0, 0, 0),
    (5, 6, 7, 8, 9, 10),
    LARGE_BATCH["lengths"],
]


@pytest.fixture
def call(path):
    with path.forced():
        yield make_call(path.device, **LARGE_BATCH)


def check(results, call):
    torch.cuda.synchronize()
    assert_matches(results, call)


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
def test_a_graph_replays_a_step_with_new_data_and_query_offsets(path, call):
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


@on_paths(UNFUSED, FUSED, PORTABLE)
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_nested_q_does_not_wait_for_the_gpu(call):
    q = nested(call["q"], call["cu_seqlens_q"])
    torch.cuda.set_sync_debug_mode("error")
    try:
        (output,) = run(without(call, "cu_seqlens_q") | {"q": q})
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check([output.values()], call)
