"""A `max_seqlen_k` that is too small, or missing, changes no result and no gradient."""

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses import FakeTensorMode
from torch.profiler import ProfilerActivity, profile

from freenorm._attention import key_padding
from support.attention import (
    CPU,
    LONG_KEYS,
    OPERATOR,
    PORTABLE,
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
from support.attention_loop import exact, unfused
from support.calls import run, without
from support.gradients import exact_gradients, gradients
from support.runtime import assert_passes_in_a_fresh_process

KEYS, OTHER_KEYS = (10, 0, 30, 7), (1, 44, 0, 2)


@pytest.fixture(params=["small", "large"])
def size(request, monkeypatch):
    """Treats the call as one of this size, and a CPU as a device that has to be waited for."""
    monkeypatch.setattr(key_padding, "_is_on_host", lambda lengths: False)
    if request.param == "large":
        monkeypatch.setattr(key_padding, "FEW_ELEMENTS", 1)
    return request.param


only_large = pytest.mark.parametrize("size", ["large"], indirect=True)


def short_call(device, bound=3, **options):
    defaults = {"size": 8, "causal": True, "dtype": torch.float64, "block": {}}
    return make_call(device, (5, 3, 12, 0), keys=KEYS, **defaults | options) | {
        "max_seqlen_k": bound
    }


def with_keys(call, lengths):
    return call | {"cu_seqlens_k": offsets_of(lengths, call["k"].device)}


def check_training(function, call):
    def checked(leaves):
        results = function(leaves)
        torch.testing.assert_close(results, exact(call))
        return results

    upstream = [torch.randn_like(exact(call)[0])]
    expected = exact_gradients(call, upstream, "qkv", exact)
    torch.testing.assert_close(gradients(checked, call, upstream, "qkv"), expected)


def flops(call):
    """The profiler sees the products inside an operator."""
    with profile(activities=[ProfilerActivity.CPU], with_flops=True) as record:
        run(call)
    return sum(event.flops for event in record.events() if event.name == "aten::bmm")


@on_paths(CPU, OPERATOR, UNFUSED, LONG_KEYS, PORTABLE)
def test_a_bound_that_is_one_short(path):
    head_size = 64 if path.uses_the_operators else 80
    call = make_call(path.device, (100, 300), keys=(100, 300), size=head_size, causal=True)
    path.check_training(call | {"max_seqlen_k": 299})


@pytest.mark.parametrize("bound", [None, 0, 1, 29, 2**70])
@pytest.mark.parametrize(
    "options", [{"activation": "softmax", "window": (4, 0)}, {"dense": (4, 6)}], ids=str
)
def test_any_bound(device, size, bound, options):
    check_training(run, short_call(device, bound, **options))


@pytest.mark.parametrize("cached", [{}, {"max_seqlen": 3}], ids=str)
def test_nested_keys_that_do_not_know_their_longest_sequence(device, size, cached):
    def run_nested(call):
        keys = {name: nested(call[name], call["cu_seqlens_k"], **cached) for name in "kv"}
        return run(without(call, "cu_seqlens_k", "max_seqlen_k") | keys)

    check_training(run_nested, short_call(device))


@pytest.mark.parametrize("bound", [None, 3, 16])
def test_a_large_call_does_only_the_work_of_its_longest_sequence(device, bound):
    call = make_call(device, dense=(64, 16), keys=(16,) * 64, size=36, block={})
    assert flops(call | {"max_seqlen_k": bound}) == 4 * call["q"].numel() * 16


@pytest.mark.parametrize(
    ("size", "options"),
    [("small", {"dynamic": False}), ("large", {"fullgraph": True, "dynamic": True}), ("large", {})],
    indirect=["size"],
    ids=str,
)
def test_one_compiled_graph_serves_any_offsets(device, size, options):
    torch.compiler.reset()
    backend = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(run, backend=backend, **options)
    call = short_call(device, activation="softmax", dense=(4, 6))
    for lengths in (KEYS, OTHER_KEYS, (1, 0, 0, 0), (0, 0, 0, 0)):
        with torch._dynamo.config.patch(error_on_recompile=lengths != KEYS):
            check_training(compiled, with_keys(call, lengths))
    code = backend.graphs[-1].code
    assert "cummax" in code  # The graph is whole: it reaches from the offsets to the attention.
    assert ("_attention_in_parts" if size == "large" else ".softmax(") in code
    assert "_key_length" not in code


@only_large
def test_one_compiled_transform_serves_any_offsets(device, size):
    def grad_of_q(call):
        return torch.func.grad(lambda q: run(call | {"q": q})[0].sum())(call["q"])

    torch.compiler.reset()
    compiled = torch.compile(grad_of_q, backend="aot_eager", fullgraph=True)
    for lengths in (KEYS, OTHER_KEYS):
        call = with_keys(short_call(device), lengths)
        with torch._dynamo.config.patch(error_on_recompile=lengths != KEYS):
            found = compiled(call)
        expected = exact_gradients(call, [torch.ones_like(found)], "q", exact)
        torch.testing.assert_close([found], expected)


@only_large
def test_an_exported_program_serves_any_offsets(device, size):
    call, names = short_call(device), ("q", "k", "v", "cu_seqlens_k")

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return run(call | dict(zip(names, tensors, strict=True)))

    program = torch.export.export(Layer(), ([call[name] for name in names],)).module()
    check_training(
        lambda call: program([call[name] for name in names]), with_keys(call, OTHER_KEYS)
    )


@only_large
def test_vmap_over_the_offsets(device, size):
    calls = [with_keys(short_call(device), KEYS)]
    calls.append(with_keys(calls[0], OTHER_KEYS))
    stacked = torch.stack([call["cu_seqlens_k"] for call in calls])
    (outputs,) = torch.vmap(lambda offsets: run(calls[0] | {"cu_seqlens_k": offsets}))(stacked)
    torch.testing.assert_close(list(outputs), [exact(call)[0] for call in calls])


@on_paths(OPERATOR, LONG_KEYS, PORTABLE)
def test_create_graph_after_a_fused_forward_pass(path, size):
    call = short_call(path.device, size=64, dtype=torch.bfloat16)
    leaves = {name: call[name].clone().requires_grad_() for name in "qkv"}
    upstream = upstream_for(call)
    output = path.run(call | leaves)
    grads = torch.autograd.grad(output, list(leaves.values()), upstream, create_graph=True)
    assert_gradients_match([grad.detach() for grad in grads], call, upstream, "qkv")


def test_fake_tensors_give_shapes():
    with FakeTensorMode():
        call = short_call("cpu")
        assert run(call)[0].shape == call["q"].shape


@only_large
def test_a_large_capture_checks_the_bound_that_it_has_to_use(size, monkeypatch):
    monkeypatch.setattr(key_padding, "_is_capturing", lambda lengths: True)
    for bound in (None, 30):
        check_training(run, short_call("cpu", bound))
    with pytest.raises(RuntimeError, match=r"^max_seqlen_k is less than"):
        run(short_call("cpu", 29))


@pytest.mark.gpu
@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(
    ("size", "bound"), [("small", 3), ("large", None), ("large", 44)], indirect=["size"]
)
def test_a_graph_replays_with_a_longer_sequence(size, bound, is_compiled):
    torch.compiler.reset()
    function = torch.compile(run, fullgraph=True) if is_compiled else run
    call = short_call("cuda", bound)
    graph, results = captured(lambda: function(call))
    call["cu_seqlens_k"].copy_(offsets_of(OTHER_KEYS, "cuda"))
    graph.replay()
    torch.testing.assert_close(results, exact(call))


@pytest.mark.gpu
@only_large
def test_a_captured_backward_pass_replays_with_a_longer_sequence(size):
    call = short_call("cuda", 44, dtype=torch.bfloat16)
    upstream = upstream_for(call)
    graph, (output, *grads) = captured(lambda: step(call, upstream))
    call["cu_seqlens_k"].copy_(offsets_of(OTHER_KEYS, "cuda"))
    graph.replay()
    assert_matches([output], call)
    assert_gradients_match(grads, call, upstream)


@pytest.mark.gpu
def test_the_cuda_graphs_of_torch_compile_follow_the_offsets(size):
    torch.compiler.reset()
    compiled, call = torch.compile(run, fullgraph=True, mode="reduce-overhead"), short_call("cuda")
    for lengths in (KEYS, KEYS, KEYS, OTHER_KEYS, OTHER_KEYS, OTHER_KEYS, KEYS):
        each = with_keys(call, lengths)
        torch.testing.assert_close(compiled(each), unfused(each))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
def test_a_small_call_does_not_wait_for_the_gpu():
    call = short_call("cuda")
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = run(call)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(results, exact(call))


FAILING_REPLAY = """
import os, pytest, torch
from support.attention import *
call = make_call("cuda", (16,) * 64, keys=(16,) * 64, size=36)
graph, _ = captured(lambda: run(call))
call["cu_seqlens_k"][1] += 1
with pytest.raises(RuntimeError, match="device-side assert"):
    graph.replay()
    torch.cuda.synchronize()
os._exit(0)
"""


@pytest.mark.gpu
def test_a_large_replay_past_its_bound_fails():
    assert_passes_in_a_fresh_process(FAILING_REPLAY)
