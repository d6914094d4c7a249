"""Gradients, through PyTorch's operators and through the operator's node."""

from dataclasses import replace

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from freenorm._plan import PATHS, forced
from support.attention import (
    AFFINE,
    CPU,
    FUSED,
    LONG_KEYS,
    OPERATOR,
    PORTABLE,
    TENSORS,
    TRANSPORTS,
    assert_gradients_match,
    deterministic,
    make_call,
    on_paths,
    upstream_for,
)
from support.attention_loop import unfused
from support.baselines import assert_accurate
from support.calls import map_tensors, misaligned, run
from support.gradients import (
    OperatorCalls,
    assert_equal,
    assert_gradients_accurate,
    exact_gradients,
    forward,
    gradients,
    subsets,
)

on_the_cpu = on_paths(CPU, OPERATOR)
through_the_node = on_paths(OPERATOR, FUSED, PORTABLE)


@pytest.fixture(params=[CPU, OPERATOR, FUSED])
def path(request):
    return request.param


@pytest.fixture
def call(path):
    return make_call(path.device, (40, 0, 1, 70), keys=16, padding=(0, 3), affine=AFFINE)


@pytest.mark.parametrize("dense", [(3, 33), None], ids=["dense", "packed"])
@pytest.mark.parametrize("affine_dtype", [None, torch.float32])
def test_every_tensor_gets_a_gradient_of_its_dtype(path, dtype, dense, affine_dtype):
    options = {"dtype": dtype, "affine": AFFINE, "affine_dtype": affine_dtype}
    path.check_gradients(make_call(path.device, dense=dense, keys=16, **options))


@on_paths(CPU, OPERATOR, *TRANSPORTS, PORTABLE)
def test_every_subset_of_the_tensors(path):
    call = make_call(path.device, (200, 0, 1, 330), heads=3, keys=16, affine=AFFINE)
    path = replace(path, sm_count=8)  # Each team then has several tiles.
    upstream = upstream_for(call)
    exacts = exact_gradients(call, [upstream], TENSORS, unfused)
    baselines = gradients(unfused, call, [upstream], TENSORS)
    for wanted in subsets(TENSORS):
        expected = ([each[TENSORS.index(name)] for name in wanted] for each in (exacts, baselines))
        assert_accurate(path.gradients(call, upstream, wanted), *expected)


@on_the_cpu
@pytest.mark.parametrize("check", [gradcheck, gradgradcheck])
@pytest.mark.parametrize(
    "options",
    [
        {"affine": AFFINE},
        {"affine": AFFINE, "dense": (2, 3), "pre_norm": "rms"},
        {"affine": AFFINE[:2], "post_norm": None, "outer_residual": False, "eps": 0.5},
        {"affine": AFFINE[2:], "pre_norm": None, "inner_residual": False, "eps": 0.5},
        {"block": {}},
        {"keys": (2, 3, 0), "activation": "softmax", "causal": True, "key_heads": 1, "size": 64},
        {"keys": (2, 0), "dense": (2, 3), "shares_q": True, "window": (1, 0), "size": 64},
    ],
    ids=["packed", "dense", "pre_norm", "post_norm", "gdpa", "masked_softmax", "shared_q"],
)
def test_finite_differences(path, check, options):
    options = {"keys": 3, "padding": (1, 1), "dtype": torch.float64} | options
    call = make_call("cpu", (5, 0, 1), **options)
    names = [name for name in TENSORS if name in call]
    leaves = [call[name].requires_grad_() for name in names]

    def function(*tensors):
        return run(call | dict(zip(names, tensors, strict=True)))

    with path.forced():
        assert check(function, leaves, fast_mode=True)


def test_one_tensor_as_q_k_and_v(path):
    call = make_call(path.device, dense=(2, 20), keys=20)

    def shared(function):
        return lambda call: function(call | {"k": call["q"], "v": call["q"]})

    upstream = [upstream_for(call)]
    grads = gradients(shared(path.run), call, upstream, ["q"])
    assert_gradients_accurate(grads, call, upstream, ["q"], shared(unfused))


@on_paths(CPU, OPERATOR, FUSED, LONG_KEYS, PORTABLE)
@pytest.mark.parametrize(
    "view",
    [
        lambda t: t[:1, :1, :1].expand_as(t),
        lambda t: t[:1].expand_as(t),
        lambda t: t.permute(2, 1, 0).contiguous().permute(2, 1, 0),
        lambda t: t.repeat_interleave(2, -1)[..., ::2],
        lambda t: t.transpose(0, 1).contiguous().transpose(0, 1),
        lambda t: torch.stack([t * torch.nan, t], 1)[:, 1],
        misaligned,
    ],
    ids=["scalar", "row", "transposed", "every_other", "heads_first", "spaced", "misaligned"],
)
def test_strided_upstream_gradients_are_read_and_not_modified(path, call, view):
    upstream = view(upstream_for(call))
    packed = upstream.clone(memory_format=torch.contiguous_format)
    grads = path.gradients(call, upstream)
    assert_equal(upstream, packed)
    assert_gradients_match(grads, call, packed)


def test_a_long_sum(path):
    call = make_call(path.device, (4000, 96), keys=1, post_norm=None, affine=["pre_norm_bias"])
    call["v"].zero_()
    (grad,) = path.gradients(call, torch.ones_like(call["q"]), ["pre_norm_bias"])
    assert_equal(grad, torch.full_like(grad, 4096))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(path, call, reentrant):
    upstream = upstream_for(call)
    leaves = [call[name].clone().requires_grad_() for name in TENSORS]

    def function(*tensors):
        return path.run(call | dict(zip(TENSORS, tensors, strict=True)))[0]

    checkpoint(function, *leaves, use_reentrant=reentrant).backward(upstream)
    assert_equal([leaf.grad for leaf in leaves], path.gradients(call, upstream))


@pytest.mark.parametrize("activation", ["silu", "softmax"])
def test_a_retained_graph_and_a_result_modified_in_place(path, activation):
    call = make_call(path.device, keys=16, block={}, activation=activation)
    upstream = upstream_for(call)
    q = call["q"].clone().requires_grad_()
    output = path.run(call | {"q": q})[0].add_(1)
    expected = path.gradients(call, upstream, ["q"])
    for _ in range(2):
        assert_equal(torch.autograd.grad(output, q, upstream, retain_graph=True), expected)


@on_paths(OPERATOR)
def test_a_batch_of_upstream_gradients(path, call):
    upstreams = torch.stack([upstream_for(call), upstream_for(call)])
    q = call["q"].clone().requires_grad_()
    (grads,) = torch.autograd.grad(path.run(call | {"q": q}), q, upstreams, is_grads_batched=True)
    for grad, upstream in zip(grads, upstreams, strict=True):
        assert_gradients_match([grad], call, upstream, ["q"])


@on_paths(OPERATOR, FUSED)
@pytest.mark.parametrize("name", ["cluster", "global", "unfused"])
def test_the_backward_pass_can_be_forced_on_its_own(path, call, name):
    upstream = upstream_for(call)
    backward = forward(path.run, call, TENSORS)
    with forced(name, sm_count=9, backward=True), OperatorCalls() as calls:
        grads = backward([upstream])
    assert_gradients_match(grads, call, upstream)
    requests = [arguments["request"] for arguments in calls.named.values()]
    expected = ("portable", 0) if name == "unfused" else (name, 9)
    assert requests == [[PATHS.index(expected[0]), 0, 0, 0, expected[1], 0]]


@on_paths(OPERATOR)
@pytest.mark.parametrize("is_on", [False, True])
def test_the_backward_pass_follows_the_deterministic_mode_of_its_own_time(path, call, is_on):
    with deterministic(not is_on):
        backward = forward(path.run, call, TENSORS)
    with deterministic(is_on), OperatorCalls() as calls:
        backward([call["q"]])
    assert calls.named["attention_backward"]["deterministic"] is is_on


def test_a_gradient_penalty(path, call):
    path.check_a_gradient_penalty(call, upstream_for(call))


def test_autocast_gives_fp32_leaves_fp32_gradients(path, call, dtype):
    call |= {name: call[name].to(dtype) for name in "qkv"}
    call |= {name: call[name].float() for name in AFFINE}
    upstream = upstream_for(call)
    with torch.autocast(path.device, dtype):
        backward = forward(path.run, call | {name: call[name].float() for name in "kv"}, TENSORS)
    grad_q, *others = path.gradients(call, upstream)
    assert_equal(backward([upstream]), [grad_q, *map_tensors(torch.Tensor.float, others)])


@through_the_node
@pytest.mark.parametrize(
    ("norms", "row_bytes"),
    [
        (("layer", "rms"), 2 * 256 + 3 * 4),
        (("rms", "rms"), 2 * 256 + 2 * 4),
        ((None, "rms"), 2 * 256 + 4),
        (("layer", None), 2 * 4),
        ((None, None), 0),
    ],
    ids=str,
)
@pytest.mark.parametrize(("activation", "more"), [("silu", 0), ("softmax", 2 * 256 + 2 * 4)])
def test_the_bytes_that_the_node_saves_beyond_its_inputs(path, norms, row_bytes, activation, more):
    options = {"pre_norm": norms[0], "post_norm": norms[1], "activation": activation}
    call = make_call(path.device, keys=16, **options)
    saved = {}

    def pack(tensor):
        saved[tensor.data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(path.run, call, TENSORS)
    for name in ("q", "k", "v", "cu_seqlens_q"):
        del saved[call[name].data_ptr()]
    assert sum(saved.values()) == (row_bytes + more) * len(call["q"])


@through_the_node
@pytest.mark.parametrize("requires_grad", [False, True])
def test_nothing_is_saved_where_no_gradient_is_needed(path, call, requires_grad):
    call["q"].requires_grad_(requires_grad)
    with OperatorCalls() as calls, torch.set_grad_enabled(not requires_grad):
        path.run(call)
    with torch.no_grad():
        _, *saved = torch.ops.freenorm._attention(*calls.arguments["attention"])
    assert saved == [None] * 6


@through_the_node
@pytest.mark.parametrize(
    ("wanted", "products"),
    [
        (TENSORS, 5),
        (["q"], 3),
        (["k"], 3),
        (["v"], 2),
        (["pre_norm_bias"], 3),
        (["post_norm_weight"], 0),
    ],
)
@pytest.mark.parametrize("keys", [16, (40, 0, 8)], ids=["dense", "jagged"])
def test_each_wanted_gradient_costs_its_products_with_the_keys(path, wanted, products, keys):
    call = make_call(path.device, dense=(3, 10), keys=keys, affine=AFFINE)
    product = 2 * call["q"].numel() * 16
    with FlopCounterMode(display=False) as counter:
        backward = forward(path.run, call, wanted)
    assert counter.get_total_flops() == 2 * product
    with FlopCounterMode(display=False) as counter:
        backward([torch.ones_like(call["q"])])
    assert counter.get_total_flops() == products * product
