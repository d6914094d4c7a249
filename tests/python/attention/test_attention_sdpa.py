"""Softmax goes to `scaled_dot_product_attention` where that is faster and means the same."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import freenorm
from freenorm._attention import sdpa
from freenorm._attention.call import AttentionCall
from support.attention import AFFINE, BLOCK, TENSORS, AttentionPath, make_call, upstream_for
from support.attention_long_keys import check
from support.attention_loop import unfused
from support.calls import explain, run
from support.gradients import OperatorCalls, assert_gradients_accurate, gradients

SOFTMAX = {"dense": (2, 70), "keys": 70, "size": 64, "block": {}, "activation": "softmax"}
LONG = SOFTMAX | {"keys": 600}


@pytest.fixture
def path(device, monkeypatch):
    """The CPU has an SDPA too, so it is given every call that means the same."""
    if device == "cpu":
        monkeypatch.setattr(
            AttentionCall,
            "why_sdpa",
            lambda call: "test" if sdpa.means_the_same(call.x, call.links[0].attention) else None,
        )
    return AttentionPath("cpu" if device == "cpu" else "unfused")


def takes_sdpa(path, call):
    with path.forced(), OperatorCalls() as calls:
        run(call)
        is_planned = explain(call).kernel.startswith("scaled_dot_product_attention")
    assert not (is_planned and "attention" in calls.arguments)
    return is_planned


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True},
        {"window": (-1, 0), "scale": 0.3},
        {"heads": 4, "key_heads": 2, "keys": 200},
        {"dense": (3, 1), "causal": True},
        {"size": 72, "dtype": torch.float16},
        {"size": 256},
        LONG | {"block": BLOCK, "affine": AFFINE},
        LONG
        | {"block": BLOCK | {"pre_norm": "rms"}, "affine": AFFINE, "affine_dtype": torch.float32},
        LONG | {"block": BLOCK | {"post_norm": None, "outer_residual": False}},
        {"block": BLOCK | {"pre_norm": None, "post_norm": None}},
    ],
    ids=str,
)
def test_it_takes_what_means_the_same(path, options):
    call = make_call(path.device, **SOFTMAX | options)
    assert takes_sdpa(path, call)
    check(path, call)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "silu"},
        {"causal": True, "keys": 71},
        {"window": (5, 0)},
        {"window": (-1, 1)},
        {"dropout": 0.1},
        {"scale": 0},
        {"scale": -0.1},
        {"shares_q": True},
        {"keys": 0},
        {"heads": 4, "key_heads": 2, "size": 200},
        {"keys": (30, 40)},
        {"dense": None},
    ],
    ids=str,
)
def test_it_leaves_the_rest(path, options):
    assert not takes_sdpa(path, make_call(path.device, **SOFTMAX | options))


def test_it_leaves_a_mask_and_a_misaligned_tensor(path):
    call = make_call(path.device, **SOFTMAX)
    assert not takes_sdpa(path, call | {"mask": call["q"][:, None, :, 0, :1] > 0})
    shifted = torch.cat([call["k"].new_zeros(1), call["k"].flatten()])[1:].view_as(call["k"])
    assert not takes_sdpa(path, call | {"k": shifted})


def test_the_result_is_contiguous_and_may_be_written(path):
    call = make_call(path.device, **SOFTMAX)
    call |= {name: call[name].transpose(1, 2).contiguous().transpose(1, 2) for name in "qkv"}
    upstream = upstream_for(call)

    def doubled_in_place(call):
        (output,) = path.run(call)
        assert output.is_contiguous()
        return (output.mul_(2),)

    assert takes_sdpa(path, call)
    grads = gradients(doubled_in_place, call, [upstream], TENSORS)
    assert_gradients_accurate(grads, call, [upstream], TENSORS, lambda it: (2 * unfused(it)[0],))


def test_the_output_gradient_may_change_its_layout(path):
    call = make_call(path.device, **SOFTMAX)
    upstream = upstream_for(call).contiguous()
    heads_first = upstream.transpose(1, 2).contiguous().transpose(1, 2)
    shifted = torch.cat([upstream.new_zeros(1), upstream.flatten()])[1:].view_as(upstream)
    for each in (upstream, heads_first, shifted, upstream[:1].expand_as(upstream)):
        grads = gradients(path.run, call, [each], TENSORS)
        assert_gradients_accurate(grads, call, [each], TENSORS, unfused)


def test_a_gradient_penalty_and_a_batch_of_gradients(path):
    call = make_call(path.device, **SOFTMAX, causal=True)
    upstream = upstream_for(call)
    path.check_a_gradient_penalty(call, upstream)
    q, both = call["q"].clone().requires_grad_(), torch.stack([upstream, upstream])
    (batch,) = torch.autograd.grad(path.run(call | {"q": q}), q, both, is_grads_batched=True)
    assert_gradients_accurate([batch[1]], call, [upstream], "q", unfused)


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_code_calls_it_too(path, dynamic):
    call = make_call(path.device, **SOFTMAX)
    graphs = []

    def keep(graph, _):
        graphs.append(graph.code)
        return graph

    def attend(q, k, v):
        return freenorm.gdpa(q, k, v, activation="softmax", scale=0.125)

    torch.compiler.reset()
    with freenorm.portable():
        tensors = [call[name] for name in "qkv"]
        found = torch.compile(attend, backend=keep, fullgraph=True, dynamic=dynamic)(*tensors)
        torch.testing.assert_close(found, attend(*tensors), rtol=0.02, atol=0.02)
    assert dynamic or "scaled_dot_product_attention" in graphs[0]


def test_it_is_not_taken_where_it_would_store_the_scores(path):
    with sdpa_kernel(SDPBackend.MATH):
        assert not takes_sdpa(path, make_call(path.device, **SOFTMAX))


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("options", "trains", "expected"),
    [
        ({"dense": (1, 1), "keys": 8192}, False, False),
        ({"dense": (1, 1), "keys": 8192, "size": 80}, False, True),
        ({"dense": (16, 1024), "keys": 1024, "heads": 4}, False, True),
        ({"dense": (16, 1024), "keys": 1024, "heads": 4}, True, False),
        ({"dense": (16, 1024), "keys": 1024, "heads": 4, "key_heads": 1}, True, False),
        ({"dense": (64, 256), "keys": 256, "heads": 4, "key_heads": 1}, True, True),
        ({"dense": (16, 1024), "keys": 1024, "heads": 4, "size": 256}, True, True),
        ({"dense": (16, 1024), "keys": 1024, "heads": 4, "block": BLOCK}, False, False),
    ],
    ids=str,
)
def test_on_hopper_it_takes_only_what_it_is_faster_at(options, trains, expected):
    call = make_call("cuda", **SOFTMAX | options)
    call["q"].requires_grad_(trains)
    assert takes_sdpa(AttentionPath("fastest"), call) == expected


@pytest.mark.parametrize(
    ("q", "k", "trains", "reason"),
    [
        ((1, 1, 32, 128), (1, 8192, 8, 128), False, None),
        ((64, 16, 12, 64), (64, 100, 12, 64), False, None),
        ((1, 1, 32, 128), (1, 8192, 1, 128), False, "so many heads share their keys"),
        ((16, 1, 32, 128), (16, 4096, 8, 128), False, None),
        ((20, 1, 32, 128), (20, 4096, 8, 128), False, "more heads of keys than SMs"),
        ((1, 1, 32, 80), (1, 8192, 8, 80), False, "at this head size"),
        ((16, 4, 8, 128), (16, 1024, 8, 128), True, "so few queries"),
        ((1, 128, 8, 128), (1, 16384, 8, 128), False, None),
        ((8, 2048, 32, 128), (8, 2048, 1, 128), True, None),
        ((1, 4096, 16, 128), (1, 4096, 8, 128), True, "so few heads"),
        ((64, 256, 4, 128), (64, 256, 1, 128), True, "so few heads"),
    ],
)
def test_hopper_keeps_the_calls_that_it_decodes_or_splits(q, k, trains, reason):
    found = sdpa.why_faster_than_hopper(
        q, k, trains=trains, masks=False, drops=False, has_norms=False
    )
    assert found is None if reason is None else reason in found
