"""An invalid call names its cause, and `explain` names why a valid one does not fuse."""

import pytest
import torch

import freenorm
from freenorm._plan import forced
from support.attention import (
    AFFINE,
    BLOCK,
    KERNELS,
    LONG_KV,
    SHORT_KV,
    TRANSPORTS,
    AttentionPath,
    assert_matches,
    make_call,
    nested,
    on_paths,
)
from support.calls import explain, run, without
from support.gradients import OperatorCalls
from support.paths import kernels_run, most_peers

PACKED = {"lengths": (3, 5), "keys": 4, "size": 8, "affine": AFFINE}
DENSE = PACKED | {"dense": (2, 3)}
JAGGED_KEYS = PACKED | {"keys": (2, 6)}


def to(value):
    return lambda _: value


def offsets(*values):
    return to(torch.tensor(values))


MISTAKES = [
    *[
        (PACKED, name, *mistake)
        for name in ("k", "v", *AFFINE)
        for mistake in [
            (lambda t: t[..., :-1], ValueError, "has shape"),
            (lambda t: t[None], ValueError, "has shape"),
            (torch.Tensor.half, TypeError, "has dtype torch.float16"),
            (lambda t: t.to("meta"), ValueError, "is on meta"),
            (torch.Tensor.tolist, TypeError, "is a list"),
        ]
    ],
    *[
        (JAGGED_KEYS, name, *mistake)
        for name in ("cu_seqlens_q", "cu_seqlens_k")
        for mistake in [
            (lambda t: t[None], ValueError, "has shape"),
            (lambda t: t[:0], ValueError, "has shape"),
            (torch.Tensor.float, TypeError, "has dtype torch.float32"),
            (lambda t: t.to("meta"), ValueError, "is on meta"),
            (torch.Tensor.tolist, TypeError, "is a list"),
            (offsets(0, 6, 4), ValueError, "has 4 at index 2"),
            (offsets(0, 5, 200), ValueError, "has 200 at index 2"),
            (offsets(-1, 3, 5), ValueError, "has -1 at index 0"),
        ]
    ],
    (PACKED, "q", torch.Tensor.tolist, TypeError, "is a list"),
    (PACKED, "q", torch.Tensor.long, TypeError, "has dtype torch.int64"),
    (PACKED, "q", lambda t: t.flatten(1), ValueError, "has shape"),
    (DENSE, "q", lambda t: t[0], ValueError, "has shape.*with cu_seqlens_q"),
    (DENSE, "q", lambda t: t[..., :0], ValueError, "has shape"),
    (DENSE, "k", lambda t: t[0], ValueError, "has shape.*with cu_seqlens_k"),
    (DENSE, "k", lambda t: t[:, :, :0], ValueError, "has shape"),
    (DENSE, "k", lambda t: t.repeat(1, 1, 2, 1), ValueError, "has shape.*divides 2"),
    (DENSE, "k", lambda t: t[:1], ValueError, "has 1 sequences"),
    (PACKED, "k", lambda t: t[:1], ValueError, "has 1 sequences"),
    (DENSE, "k", torch.Tensor.float, TypeError, "has dtype torch.float32"),
    (DENSE, "v", lambda t: t[:, :3], ValueError, "has shape"),
    (DENSE, "cu_seqlens_q", offsets(0, 3, 6), ValueError, "is given"),
    (DENSE, "cu_seqlens_k", offsets(0, 4, 8), ValueError, "is given"),
    (JAGGED_KEYS, "cu_seqlens_k", lambda t: t[:2], ValueError, "has 1 sequences"),
    (DENSE, "max_seqlen_k", to(4), ValueError, "is 4"),
    (JAGGED_KEYS, "max_seqlen_k", to(-1), ValueError, "is -1"),
    (JAGGED_KEYS, "max_seqlen_k", to(6.0), TypeError, "is 6.0"),
    (JAGGED_KEYS, "max_seqlen_k", torch.tensor, TypeError, "is tensor"),
    (DENSE, "activation", to("tanh"), ValueError, "is 'tanh'.*'softmax'"),
    (DENSE, "activation", to(torch.relu), ValueError, "is <built-in"),
    (DENSE, "scale", to(torch.nan), ValueError, "is nan"),
    (DENSE, "scale", to(-torch.inf), ValueError, "is -inf"),
    (DENSE, "scale", to(torch.tensor(1.0)), TypeError, "is tensor"),
    (DENSE, "causal", to(1), TypeError, "is 1"),
    (DENSE, "window", to(3), TypeError, "is 3"),
    (DENSE, "window", to((1, 2, 3)), TypeError, r"is \(1, 2, 3\)"),
    (DENSE, "window", to((1, None)), TypeError, r"is \(1, None\)"),
    (DENSE, "window", to((-2, 0)), ValueError, r"is \(-2, 0\)"),
    (DENSE, "eps", to(-1.0), ValueError, "is -1.0"),
    (DENSE, "pre_norm", to("batch"), ValueError, "is 'batch'"),
    (DENSE, "post_norm", to("layer"), ValueError, "is 'layer'"),
    (DENSE, "inner_residual", to(None), TypeError, "is None"),
    (DENSE, "outer_residual", to("no"), TypeError, "is 'no'"),
]


def assert_refused(call, error, pattern):
    for function in (run, explain):
        with pytest.raises(error, match=pattern) as caught:
            function(call)
        assert "; expected " in str(caught.value)


@pytest.mark.parametrize(("shape", "name", "spoil", "error", "complaint"), MISTAKES)
def test_a_mistake_is_named(shape, name, spoil, error, complaint):
    call = make_call("cpu", **shape)
    assert_refused(call | {name: spoil(call.get(name))}, error, f"^{name} {complaint}")
    assert_matches(run(call), call)


@pytest.mark.parametrize("name", AFFINE)
def test_a_parameter_without_its_norm_is_refused(name):
    call = make_call("cpu", **DENSE | {"affine": [name]}, pre_norm=None, post_norm=None)
    assert_refused(call, ValueError, f"^{name} is given")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["k", "cu_seqlens_q", "post_norm_weight"])
def test_a_tensor_left_on_the_cpu_is_named(name):
    call = make_call("cuda", affine=AFFINE)
    assert_refused(call | {name: call[name].cpu()}, ValueError, f"^{name} is on cpu")


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_nested_tensors_of_other_kinds_are_refused():
    call = make_call("cpu", **JAGGED_KEYS)
    rows, starts, key_starts = call["q"], call["cu_seqlens_q"], call["cu_seqlens_k"]
    q, k, v = nested(rows, starts), nested(call["k"], key_starts), nested(call["v"], key_starts)
    valid = without(call, "cu_seqlens_q", "cu_seqlens_k") | {"q": q, "k": k, "v": v}
    for change, error, pattern in [
        ({"q": nested(rows, starts, lengths=torch.tensor([2, 4]))}, ValueError, "q .* holes"),
        ({"q": q.transpose(1, 2)}, ValueError, "q has shape"),
        ({"q": nested(rows.flatten(1), starts)}, ValueError, "q has shape"),
        ({"q": torch.nested.nested_tensor([rows[:3], rows[3:]])}, TypeError, "q .* layout"),
        ({"cu_seqlens_q": starts}, ValueError, "cu_seqlens_q is given"),
        ({"cu_seqlens_k": key_starts}, ValueError, "cu_seqlens_k is given"),
        ({"v": call["v"]}, TypeError, "v is not nested"),
        ({"v": nested(call["v"], starts)}, ValueError, "v has offsets of its own"),
        ({"k": call["k"], "cu_seqlens_k": key_starts}, TypeError, "v is nested"),
    ]:
        assert_refused(valid | change, error, f"^{pattern}")
    assert_matches([run(valid)[0].values()], call)


def operators_run(call):
    with OperatorCalls() as calls:
        run(call)
    return set(calls.arguments)


def assert_runs_unfused(call, reason):
    plan = explain(call)
    assert (plan.fused, plan.kernel) == (False, "PyTorch operators")
    assert reason in plan.reason
    assert not operators_run(call)


@pytest.mark.parametrize("size", [4, 100, 264])
def test_explain_names_the_head_size_and_a_forced_kernel_raises(hopper, size):
    call = make_call(hopper, (3, 5), keys=4, size=size)
    assert_runs_unfused(call, "head size that is a multiple of 8, up to 256")
    for function in (run, explain):
        with forced("fused"), pytest.raises(RuntimeError, match="head size"):
            function(call)


@pytest.mark.parametrize(
    ("options", "tile"),
    [
        ({}, SHORT_KV),
        ({"dense": (2, 3), "shares_q": True}, SHORT_KV),
        ({"activation": "softmax"}, LONG_KV),
        ({"causal": True}, LONG_KV),
        ({"window": (4, -1)}, LONG_KV),
        ({"keys": (3, 4)}, LONG_KV),
        ({"key_heads": 1}, LONG_KV),
        ({"size": 64}, LONG_KV),
        ({"size": 72}, LONG_KV),
        ({"dropout": 0.1}, LONG_KV),
        ({"keys": 0}, LONG_KV),
        ({"keys": 129}, LONG_KV),
        ({"heads": 17}, LONG_KV),
    ],
    ids=str,
)
def test_every_other_call_has_a_kernel_which_explain_names(hopper, options, tile):
    call = make_call(hopper, (3, 5), **{"keys": 4} | options)
    assert operators_run(call) == {"attention"}
    if hopper == "cuda":
        assert explain(call).fused
        assert explain(call).kernel.startswith(KERNELS[tile])
    if hopper == "cuda" and tile == LONG_KV:
        with forced("fused", tile=SHORT_KV), pytest.raises(RuntimeError):
            run(call)


def test_explain_names_the_device_and_the_dtype(device):
    call = make_call(device, keys=4, dtype=torch.float32)
    assert_runs_unfused(call, "NVIDIA GPU" if device == "cpu" else "bf16 and fp16")


@pytest.mark.parametrize(
    ("options", "is_apart"),
    [({"heads": 8}, False), ({"heads": 9}, True), ({"heads": 9, "block": {}}, False)],
    ids=str,
)
def test_explain_names_too_few_sms(hopper, options, is_apart):
    call = make_call(hopper, keys=4, **options)
    with forced("fastest", sm_count=8):
        assert operators_run(call) == {"attention"}
        if hopper == "cuda":
            assert explain(call).kernel.startswith(KERNELS[SHORT_KV])
            assert ("the heads need more" in explain(call).reason) == is_apart


@pytest.mark.hopper
@pytest.mark.parametrize("extra", [0, 1])
def test_the_norms_run_apart_from_more_heads_than_a_peer_group_may_have(extra):
    call = make_call("cuda", keys=40, heads=most_peers() + extra, affine=AFFINE)
    assert ("more than a quarter of the SMs" in explain(call).reason) == bool(extra)
    kernels = kernels_run(lambda: run(call))
    assert sum("streaming_norm" in kernel for kernel in kernels) == 2 * extra
    AttentionPath("fused").check_training(call)


def test_the_portable_context_leaves_what_no_kernel_takes_to_pytorch(hopper):
    with freenorm.portable():
        assert operators_run(make_call(hopper, keys=4)) == {"attention"}
        assert_runs_unfused(make_call(hopper, keys=4, size=12), "head size")


@pytest.mark.hopper
@pytest.mark.parametrize("block", [{}, BLOCK], ids=["gdpa", "block"])
@pytest.mark.parametrize("heads", [1, 4, 16])
def test_the_planner_fuses_and_explain_runs_nothing(block, heads):
    call = make_call("cuda", heads=heads, block=block)
    assert explain(call).fused
    assert not kernels_run(lambda: explain(call))
    AttentionPath("fastest").check(call)


@on_paths(*TRANSPORTS)
def test_an_impossible_transport_raises(path):
    call = make_call(path.device)
    with forced("one_tile"), pytest.raises(RuntimeError):
        run(call)
    for heads in (1, most_peers() + 1):
        with path.forced(), pytest.raises(RuntimeError, match="matches the request"):
            run(make_call(path.device, heads=heads))
    path.check(call)
