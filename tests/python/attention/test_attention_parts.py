"""PyTorch's operators take a large call in parts: the same results, in memory like the tokens'."""

from itertools import accumulate

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile
from torch.utils.checkpoint import checkpoint

from freenorm._attention import key_padding, parts
from support.attention import AFFINE, BLOCK, TENSORS, as_hopper, make_call
from support.attention_loop import exact
from support.calls import run
from support.gradients import OperatorCalls, exact_gradients, gradients


@pytest.fixture
def many_parts(monkeypatch, known_seed):
    monkeypatch.setattr(key_padding, "FEW_ELEMENTS", 0)
    monkeypatch.setattr(parts, "_SHORT_KEYS", 0)


def small_call(device="cpu", **options):
    defaults = {"lengths": (30, 0, 2, 9), "keys": (40, 3, 0, 9), "activation": "softmax"}
    return make_call(device, size=2, dtype=torch.float64, **defaults | options)


def check(function, call, wanted=TENSORS):
    (expected,) = exact(call)
    torch.testing.assert_close(function(call)[0], expected)
    upstream = [torch.randn_like(expected)]
    found = gradients(function, call, upstream, wanted)
    torch.testing.assert_close(found, exact_gradients(call, upstream, wanted, exact))


@st.composite
def options(draw):
    batch = draw(st.integers(1, 4))
    length = st.integers(1, 40)
    lengths = st.tuples(length, *[st.integers(0, 40)] * (batch - 1))
    found = {
        "keys": draw(length | lengths),
        "heads": 4,
        "key_heads": draw(st.sampled_from([1, 2, 4])),
        "padding": draw(st.sampled_from([(0, 0), (2, 3)])),
        "activation": draw(st.sampled_from(["softmax", "silu"])),
        "window": draw(st.tuples(st.integers(-1, 9), st.integers(-1, 9))),
        "dropout": draw(st.sampled_from([0, 0.3])),
        **draw(st.sampled_from([{"block": {}}, {"block": BLOCK, "affine": AFFINE}])),
    }
    if draw(st.booleans()):
        return found | {"lengths": draw(lengths)}
    return found | {"dense": (batch, draw(length)), "shares_q": draw(st.booleans())}


@settings(max_examples=60)
@given(options(), st.sampled_from([TENSORS, "q", "k", "v"]))
def test_any_call(device, many_parts, options, wanted):
    call = small_call(device, **options)
    with OperatorCalls() as calls:
        check(run, call, wanted)
    assert {"attention_in_parts", "attention_in_parts_backward"} <= set(calls.arguments)


@pytest.mark.parametrize("shape", [(3, 2, 20, 31), (3, 1, 1, 31), (20, 31), (20, 1)], ids=str)
def test_a_boolean_mask(device, many_parts, shape):
    mask = torch.rand(shape, device=device) < 0.6
    check(run, small_call(device, dense=(3, 20), keys=31, window=(8, 2), mask=mask))


def test_a_neighbours_nans_stay_there(device, many_parts):
    call = small_call(device, block={})
    upstream = [torch.randn_like(call["q"])]
    expected = [*run(call), *gradients(run, call, upstream, "qkv")]
    for tensor, first in zip((*map(call.get, "qkv"), *upstream), (30, 40, 40, 30), strict=True):
        tensor[first:] = torch.nan
    found = [*run(call), *gradients(run, call, upstream, "qkv")]
    for ours, clean, end in zip(found, expected, (30, 30, 40, 40), strict=True):
        assert torch.equal(ours[:end], clean[:end])


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing(many_parts, is_reentrant):
    call = small_call(dropout=0.3)
    q = call["q"].clone().requires_grad_()
    (output,) = checkpoint(lambda q: run(call | {"q": q}), q, use_reentrant=is_reentrant)
    output.backward(call["q"])
    torch.testing.assert_close([q.grad], exact_gradients(call, [call["q"]], "q", exact))


def test_every_kind_of_derivative_with_one_tensor_for_q_k_and_v(many_parts):
    call = small_call(lengths=(5, 2), keys=(5, 2), heads=1, causal=True, block={})
    x = call["q"].requires_grad_()

    def attend(x):
        return run(call | dict.fromkeys("qkv", x))[0]

    assert torch.autograd.gradcheck(attend, x, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(attend, x)
    expected = torch.autograd.functional.jacobian(attend, x)
    torch.testing.assert_close(torch.func.jacrev(attend)(x), expected)


@pytest.mark.parametrize("layout", [{}, {"dense": (4, 7), "shares_q": True}], ids=str)
def test_vmap_makes_one_call(many_parts, layout):
    call = small_call(**layout)
    stacked = torch.stack([call["q"], call["q"].cos()])
    with OperatorCalls() as calls:
        (outputs,) = torch.vmap(lambda q: run(call | {"q": q}))(stacked)
    assert len(calls.named["attention_in_parts"]["link_attention_key_offsets"]) == 2 * 4 + 1
    torch.testing.assert_close(list(outputs), [exact(call | {"q": q})[0] for q in stacked])


def test_an_exported_program_has_a_forward_derivative(many_parts):
    call = small_call(dense=(2, 9), keys=11)

    class Layer(torch.nn.Module):
        def forward(self, q):
            return run(call | {"q": q})

    program = torch.export.export(Layer(), (call["q"],)).module()
    point = (call["q"],), (call["q"].cos(),)
    expected = torch.func.jvp(lambda q: exact(call | {"q": q}), *point)
    torch.testing.assert_close(torch.func.jvp(program, *point), expected)


def test_the_operators_pass_opcheck(device, many_parts):
    call = small_call(device)
    with OperatorCalls() as calls:
        gradients(run, call, [call["q"]], "qv")
    for name in ("attention_in_parts", "attention_in_parts_backward"):
        checks = ["test_schema", "test_faketensor"]
        arguments = [it.detach() if torch.is_tensor(it) else it for it in calls.arguments[name]]
        operator = getattr(torch.ops.freenorm, f"_{name}").default
        outcomes = torch.library.opcheck(operator, tuple(arguments), test_utils=checks)
        assert outcomes == dict.fromkeys(checks, "SUCCESS")


def test_the_fused_operators_cpu_kernel_saves_the_same_sums(monkeypatch):
    call, sums = small_call(causal=True) | {"scale": 0.5}, []
    call |= {name: call[name].repeat(1, 1, 4) for name in "qkv"}
    for few in (key_padding.FEW_ELEMENTS, 0):
        monkeypatch.setattr(key_padding, "FEW_ELEMENTS", few)
        with as_hopper(), OperatorCalls() as calls:
            gradients(run, call, [call["q"]], "q")
        sums.append(calls.named["attention_backward"]["saved_lse"])
    torch.testing.assert_close(*sums)


def costs(function, call):
    """The most bytes that a training step holds, and the FLOPs of its products."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True, with_flops=True) as record:
        gradients(function, call, [call["q"]], "qkv")
    events = sorted(record.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    peak = max(accumulate(event.nbytes() for event in events if event.name() == "[memory]"))
    return peak, sum(event.flops for event in record.events() if event.name == "aten::bmm")


UNEVEN = (1024, *[8] * 63)
LARGE = {
    "long": {"dense": (1, 2048), "keys": 2048, "causal": True},
    "uneven": {"lengths": UNEVEN, "keys": UNEVEN},
    "packed_queries": {"lengths": (2000, 48), "keys": 1024},
}


@pytest.mark.parametrize("is_compiled", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize("name", LARGE)
def test_memory_is_in_proportion_to_the_tokens(monkeypatch, name, is_compiled):
    """All the scores alone would take about 85 times the bytes of q, k and v."""
    monkeypatch.setattr(key_padding, "FEW_ELEMENTS", 0)
    call = make_call(
        "cpu", size=8, dtype=torch.float32, activation="softmax", block={}, **LARGE[name]
    )
    torch.compiler.reset()
    function = torch.compile(run, backend="aot_eager", fullgraph=True) if is_compiled else run
    gradients(function, call, [call["q"]], "qkv")
    peak, _ = costs(function, call)
    assert 1 < peak / sum(call[name].nbytes for name in "qkv") < 16


@pytest.mark.parametrize("bound", [None, 3])
def test_one_long_sequence_adds_no_work_to_the_others(bound):
    call = make_call("cpu", UNEVEN, keys=UNEVEN, size=8, dtype=torch.float32, block={})
    _, flops = costs(run, call | {"max_seqlen_k": bound})
    products = 2 + 2 + 4  # Going forward, the same again, and going backward.
    needed = products * 2 * call["q"][0].numel() * sum(length**2 for length in UNEVEN)
    assert needed <= flops < 1.1 * needed


def test_a_causal_call_skips_the_keys_out_of_sight(many_parts):
    shape = {"dense": (1, 512), "keys": 512, "size": 8, "dtype": torch.float32}
    whole, causal = (costs(run, make_call("cpu", causal=it, **shape))[1] for it in (False, True))
    assert 0.5 < causal / whole < 0.55
