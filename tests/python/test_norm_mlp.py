"""norm_mlp, forward and backward."""

import pytest
import torch
import torch.nn.functional as F

import freenorm
from freenorm import _operators
from gradient_support import assert_gradients_accurate, gradients
from support import (
    ACTIVATIONS,
    PRE_NORM_PATHS,
    VECTORS,
    assert_accurate,
    make_call,
    make_pre_norm_call,
    map_tensors,
    unfused_pre_norm,
)

plain_and_gated = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


def make(device, gated, m=61, k=64, n=136, *, norm="layer", activation="silu", **settings):
    settings = {"norm": norm, "options": VECTORS} | settings
    call = make_pre_norm_call(device, m, k, (n, n), activation=activation, **settings)
    down = make_call(device, 0, n, k, **settings)
    for name in {"weight", "bias"} & set(call):
        call[f"up_{name}"], gate = call.pop(name)
        call[f"down_{name}"] = down[name]
        if gated:
            call[f"gate_{name}"] = gate
    return call


def run(call):
    return (freenorm.norm_mlp(**call),)


def unfused(call):
    def project(name, activation):
        linear = {
            role: call[key] for role in ("weight", "bias") if (key := f"{name}_{role}") in call
        }
        return unfused_pre_norm(call | linear | {"activation": activation})[0]

    if "gate_weight" in call:
        hidden = project("gate", call["activation"]) * project("up", None)
    else:
        hidden = project("up", call["activation"])
    bias = call["down_bias"].to(hidden.dtype) if "down_bias" in call else None
    output = F.linear(hidden, call["down_weight"], bias)
    return (output + call["x"] if call.get("add_input", True) else output,)


def check(call, function=run):
    assert_accurate(function(call), unfused(map_tensors(torch.Tensor.double, call)), unfused(call))


def check_gradients(call):
    names = [name for name in call if torch.is_tensor(call[name])]
    upstream = [result + 0.5 + torch.randn_like(result) for result in unfused(call)]
    grads = gradients(run, call, upstream, names)
    assert_gradients_accurate(grads, call, upstream, names, baseline=unfused)


@plain_and_gated
@pytest.mark.parametrize("path", PRE_NORM_PATHS)
def test_each_path_matches_fp64(path, norm, dtype, gated):
    with path.forced():
        check(make(path.device, gated, norm=norm, dtype=dtype))


@plain_and_gated
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_matches_fp64(device, gated, activation):
    check(make(device, gated, activation=activation) | {"eps": 0.5, "zero_centered": True})


@plain_and_gated
@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("m", [0, 33, 600])
@pytest.mark.parametrize("options", [("transposed",), VECTORS], ids=["bare", "affine"])
def test_gradients_match_fp64(device, norm, gated, m, options):
    check_gradients(make(device, gated, m, norm=norm, options=options))


def test_without_the_input_the_result_has_any_width(device):
    call = make(device, True, options=()) | {"add_input": False}
    check(call | {"down_weight": call["down_weight"][:24]})


def test_an_fp32_down_bias_is_not_rounded(device):
    call = make(device, False, options=())
    call["x"].fill_(-1)
    call["down_weight"].zero_()
    (output,) = run(call | {"down_bias": torch.full((64,), 1 + 2**-9, device=device)})
    assert output.dtype == torch.bfloat16
    assert (output == 2**-9).all()


@plain_and_gated
def test_autocast_gives_the_dtype_of_the_region(device, dtype, gated):
    call = make(device, gated, dtype=torch.float32)
    with torch.autocast(device, dtype):
        (output,) = run(call)
    assert output.dtype == dtype
    torch.testing.assert_close(output.float(), unfused(call)[0], rtol=0.05, atol=0.1)


@plain_and_gated
@pytest.mark.usefixtures("through_the_operators")
def test_it_traces_with_a_permuted_input(device, gated):
    call = make(device, gated, 60)
    call["x"] = call["x"].view(6, 10, 64).transpose(0, 1).requires_grad_()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    check(call, compiled)
    assert compiled(call)[0].is_contiguous()


@pytest.mark.parametrize(
    ("name", "change", "error"),
    [
        ("up_weight", lambda it: it[:, :8], ValueError),
        ("up_bias", lambda it: it[:8], ValueError),
        ("gate_weight", lambda it: it[:8], ValueError),
        ("gate_weight", lambda it: it.float(), TypeError),
        ("gate_weight", lambda it: None, ValueError),
        ("gate_bias", lambda it: it[:8], ValueError),
        ("down_weight", lambda it: it[:, :8], ValueError),
        ("down_weight", lambda it: it.to("meta"), ValueError),
        ("down_bias", lambda it: it.double(), TypeError),
        ("norm_weight", lambda it: it[:8], ValueError),
        ("activation", lambda it: "swiglu", ValueError),
        ("add_input", lambda it: 1, TypeError),
    ],
)
def test_an_invalid_call_names_the_argument(name, change, error):
    call = make("cpu", True)
    call[name] = change(call.get(name))
    with pytest.raises(error, match=name):
        run(call)
    with pytest.raises(error, match=name):
        freenorm.explain(freenorm.norm_mlp, **call)


def test_the_input_is_added_only_to_a_result_of_its_width():
    call = make("cpu", False, options=())
    with pytest.raises(ValueError, match=r"expected \[64, 136\], as add_input is True"):
        run(call | {"down_weight": call["down_weight"][:1]})


def test_explain_says_that_nothing_is_fused_on_a_cpu():
    plan = freenorm.explain(freenorm.norm_mlp, **make("cpu", True))
    assert (plan.fused, plan.kernel) == (False, "PyTorch operators")


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize(
    ("gated", "rest"),
    [(False, "the down projection"), (True, "the gating, the down projection, the sum")],
)
def test_explain_lists_what_is_left_to_pytorch(monkeypatch, gated, rest):
    monkeypatch.setattr(_operators.norm_linear, "plan", lambda *_: (True, "a GEMM", "a reason"))
    plan = freenorm.explain(freenorm.norm_mlp, **make("cpu", gated), add_input=gated)
    assert plan == freenorm.Plan(True, f"a GEMM; then PyTorch operators for {rest}", "a reason")
