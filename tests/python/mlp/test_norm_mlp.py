"""norm_mlp, forward and backward. test_mlp.py has what it shares with mlp_norm."""

import pytest
import torch

import freenorm
from freenorm._ops import operators
from support.baselines import assert_accurate, exact, unfused
from support.calls import VECTORS, explain, run
from support.gradients import OperatorCalls, check_gradients, correlated_upstream, forward
from support.linear_calls import make_norm_mlp_call
from support.mlp import plain_and_gated
from support.paths import PRE_NORM_PATHS, kernels_run

with_operators = pytest.mark.usefixtures("through_the_operators")


def make(device, gated, m=61, k=64, n=136, **settings):
    settings = {"norm": "layer", "activation": "silu", "options": VECTORS} | settings
    return make_norm_mlp_call(device, m, k, n, gated=gated, **settings)


@plain_and_gated
@with_operators
@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize(("norm", "dtype"), [("rms", torch.bfloat16), ("layer", torch.float16)])
def test_each_pre_norm_path_matches_fp64(path, norm, dtype, gated):
    call = make(path.device, gated, norm=norm, dtype=dtype)
    path.check(call)
    with path.forced():
        check_gradients(run, call)


@with_operators
@pytest.mark.parametrize(("norm", "options"), [("rms", ["transposed"]), ("layer", VECTORS)])
def test_the_inputs_gradient_is_added_on_each_backward_path(path, norm, options):
    with path.forced(backward=True):
        call = make(path.device, True, 300, 264, norm=norm, options=options)
        assert {"linear_activation_backward", "linear_norm_backward"} <= check_gradients(run, call)


@with_operators
def test_without_the_input_the_result_has_any_width(device):
    call = make(device, True, options=()) | {"add_input": False}
    call["down_weight"] = call["down_weight"][:24]
    assert_accurate(run(call), exact(call), unfused(call))
    check_gradients(run, call)


def test_an_fp32_down_bias_is_not_rounded(device):
    call = make(device, False, options=())
    call["x"].fill_(-1)
    call["down_weight"].zero_()
    (output,) = run(call | {"down_bias": torch.full((64,), 1 + 2**-9, device=device)})
    assert output.dtype == torch.bfloat16
    assert (output == 2**-9).all()


@with_operators
@pytest.mark.parametrize("m", [61, 600])
@pytest.mark.parametrize("x_dtype", [torch.float32, torch.float16], ids=str)
def test_under_autocast_the_input_has_any_dtype(device, m, x_dtype):
    call = make(device, True, m)
    call["x"] = call["x"].to(x_dtype)

    def in_a_region(c):
        with torch.autocast(device, torch.bfloat16):
            return run(c)

    assert_accurate(in_a_region(call), exact(call), unfused(call))
    check_gradients(in_a_region, call)


@with_operators
def test_an_fp32_inputs_gradient_joins_in_fp32():
    call = make("cpu", True, 600, dtype=torch.float32)
    with torch.autocast("cpu", torch.bfloat16):
        backward = forward(run, call)
    with OperatorCalls() as calls:
        backward(correlated_upstream(call))
    arguments = calls.named["linear_norm_backward"]
    assert arguments["grad_sum"].dtype == arguments["dtype"] == torch.float32


@plain_and_gated
@with_operators
def test_it_traces_with_a_permuted_input(device, gated):
    call = make(device, gated, 60)
    call["x"] = call["x"].view(6, 10, 64).transpose(0, 1).requires_grad_()
    results = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")(call)
    assert_accurate(results, exact(call), unfused(call))
    assert results[0].is_contiguous()


def test_the_input_is_added_only_to_a_result_of_its_width():
    call = make("cpu", False, options=())
    with pytest.raises(ValueError, match=r"expected \[64, 136\], as add_input is True"):
        run(call | {"down_weight": call["down_weight"][:1]})


@with_operators
def test_explain_lists_both_halves_and_follows_the_first(monkeypatch):
    plans = iter([freenorm.Plan(True, "up", "a reason"), freenorm.Plan(False, "down", "no norm")])
    monkeypatch.setattr(operators.norm_linear, "plan", lambda *_: next(plans))
    assert explain(make("cpu", True)) == freenorm.Plan(True, "up; then down", "a reason")


@plain_and_gated
@pytest.mark.hopper
@pytest.mark.parametrize("fp32", [(), ["bias"]], ids=["bf16_bias", "fp32_bias"])
def test_many_rows_take_two_kernels(gated, fp32):
    """The second may be cuBLASLt's, after a memset of its own, but that cannot add an fp32 bias."""
    call = make("cuda", gated, 32768, 512, 1024, norm="rms", options=["bias"], fp32=fp32)
    assert explain(call).fused
    kernels = [each for each in kernels_run(lambda: run(call)) if "Memset" not in each]
    assert len(kernels) == 2, kernels
    assert "gemm_kernel" in kernels[0]
    if fp32:
        assert "Residual" in kernels[1]
