"""mlp_norm, forward and backward. test_mlp.py has what it shares with norm_mlp."""

import pytest
import torch

import freenorm
from freenorm._ops import operators
from support.baselines import unfused
from support.calls import VECTORS, explain, map_tensors, run
from support.gradients import (
    OperatorCalls,
    assert_gradients_accurate,
    check_finite_differences,
    check_gradients,
    correlated_upstream,
    gradients,
    tensors_of,
)
from support.linear_calls import make_mlp_norm_call
from support.mlp import plain_and_gated
from support.operations import OPERATIONS
from support.paths import Path, kernels_run, on_hopper

pytestmark = pytest.mark.usefixtures("through_the_operators")

OPTIONS = OPERATIONS["mlp_norm"].options


def make(device, m=200, k=136, n=200, p=392, **settings):
    settings = {"norm": "layer", "activation": "gelu", "options": OPTIONS} | settings
    return make_mlp_norm_call(device, m, k, n, p, **settings)


def adding_its_input(function):
    return lambda call: function(call | {"residual": call["x"]})


@pytest.mark.parametrize(
    "variant",
    [
        {"norm": "rms", "options": (), "gated": False},
        {"dtype": torch.float16},
        {"fp32": (*VECTORS, "residual")},
    ],
    ids=["plain", "everything", "fp32"],
)
def test_each_post_norm_path_matches_fp64(path, variant):
    call = make(path.device, **variant)
    path.check(call)
    with path.forced():
        check_gradients(run, call)


@plain_and_gated
@pytest.mark.parametrize("path", [on_hopper(Path("unfused", (128, 128)), "plain_gemm")])
def test_a_tile_can_be_forced_on_the_first_half(path, gated):
    call = make("cuda", gated=gated)
    with path.forced():
        assert "cuBLASLt" not in explain(call).kernel.split("; then ")[0]
    path.check(call)


@plain_and_gated
@pytest.mark.parametrize(
    ("wanted", "compiles"), [(["x"], False), (["down_weight"], False), (None, False), (None, True)]
)
def test_the_residual_may_be_the_input(device, gated, wanted, compiles):
    call = make(device, p=136, gated=gated, options=(*VECTORS, "return_sum"))
    ours, baseline = adding_its_input(run), adding_its_input(unfused)
    if compiles:
        torch.compiler.reset()
        ours = torch.compile(ours, fullgraph=True, backend="aot_eager")
    upstream, wanted = correlated_upstream(call), wanted or tensors_of(call)
    grads = gradients(ours, call, upstream, wanted)
    assert_gradients_accurate(grads, call, upstream, wanted, baseline)


@plain_and_gated
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_the_input_as_residual_against_finite_differences(gated, check):
    call = make("cpu", 2, 4, 3, 4, gated=gated, dtype=torch.float64, options=VECTORS)
    check_finite_differences(check, call, adding_its_input(run))


def test_under_autocast_an_fp32_input_is_an_unrounded_residual(device):
    call = make(device, p=136, dtype=torch.float32, options=["return_sum"])
    call["down_weight"].zero_()
    grad, grad_sum = correlated_upstream(call)
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(adding_its_input(run)(call)[1], call["x"])
        (grad_x,) = gradients(adding_its_input(run), call, [grad.zero_(), grad_sum], ["x"])
    assert torch.equal(grad_x, grad_sum)


def test_the_inputs_gradient_is_summed_inside_the_gemms(device):
    call = make(device, p=136, options=VECTORS)
    leaves = map_tensors(torch.Tensor.requires_grad_, call)
    (output,) = adding_its_input(run)(leaves)
    with OperatorCalls() as calls:
        output.backward(torch.ones_like(output))
    assert calls.order.count("norm_linear") == 2
    assert not {"add", "sum"} & set(calls.order)


@pytest.mark.parametrize("used", [0, 1], ids=["output", "sum"])
def test_an_unused_result(device, used):
    call = make(device)
    upstream = [correlated_upstream(call)[used]]
    wanted = [name for name in tensors_of(call) if not used or not name.startswith("norm_")]
    grads = gradients(lambda c: [run(c)[used]], call, upstream, wanted)
    assert_gradients_accurate(grads, call, upstream, wanted, lambda c: [unfused(c)[used]])


def test_explain_lists_both_halves_and_follows_the_second(monkeypatch):
    monkeypatch.setattr(
        operators.norm_linear, "plan", lambda *_: freenorm.Plan(False, "up", "no norm")
    )
    monkeypatch.setattr(
        operators.linear_norm, "plan", lambda *_: freenorm.Plan(True, "down", "a reason")
    )
    assert explain(make("cpu")) == freenorm.Plan(True, "up; then down", "a reason")


@plain_and_gated
@pytest.mark.hopper
def test_many_rows_take_two_of_our_gemms(gated):
    call = make("cuda", 65536, 256, 1024, 256, gated=gated, options=(*VECTORS, "residual"))
    assert explain(call).fused
    assert ["gemm_kernel" in each for each in kernels_run(lambda: run(call))] == [True, True]
