"""A linear layer with no norm: its kernels, its sum's dtype and its plan."""

import pytest
import torch

import freenorm
from freenorm import _plan
from support.baselines import ACTIVATIONS
from support.calls import explain, run
from support.gradients import OperatorCalls, assert_equal, check_both_directions, gradients
from support.operations import OPERATIONS
from support.paths import DECODE, PLAIN_GEMM, Path, kernels_run

pytestmark = pytest.mark.usefixtures("through_the_operators")

LINEAR, ACTIVATED = OPERATIONS["linear"], OPERATIONS["linear_activation"]


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_activation_forward_and_backward(device, dtype, activation):
    settings = {"dtype": dtype, "options": ["bias"], "activation": activation}
    check_both_directions(ACTIVATED.make(device, 300, 136, 392, **settings))


@pytest.mark.parametrize("path", [PLAIN_GEMM, DECODE])
@pytest.mark.parametrize("operation", [LINEAR, ACTIVATED], ids=["residual", "activation"])
def test_a_call_is_one_kernel_of_ours(path, operation, dtype):
    settings = {"dtype": dtype, "options": operation.options, "activation": "gelu"}
    call = operation.make("cuda", 50, 1096, 392, **settings)
    path.check(call)
    with path.forced():
        assert explain(call).fused
        (kernel,) = kernels_run(lambda: run(call))
    assert ("decode_kernel" if path.name == "decode" else "gemm_kernel") in kernel


@pytest.mark.gpu
def test_explain_does_not_call_cublas_fused():
    with Path("unfused").forced():
        plan = explain(LINEAR.make("cuda", options=["residual"]))
    assert (plan.fused, plan.kernel) == (False, "cuBLASLt")


@pytest.mark.parametrize(
    ("name", "is_passed_on"), [("unfused", True), ("decode", True), ("fused", False)]
)
def test_a_request_for_a_fused_norm_leaves_it_free(name, is_passed_on):
    with _plan.forced(name), OperatorCalls() as calls:
        run(LINEAR.make("cpu"))
        assert calls.named["norm_linear"]["request"] == (_plan.request if is_passed_on else [])


@pytest.mark.parametrize("is_autocast", [False, True])
def test_an_fp32_stream_and_its_gradient_are_not_rounded(device, dtype, is_autocast):
    fp32 = ["x", "weight", "residual"] if is_autocast else ["residual"]
    call = LINEAR.make(device, dtype=dtype, options=["residual"], fp32=fp32)
    call["residual"][3, 5] = 70000
    upstream = torch.randn_like(call["residual"])
    rounded = call | {name: call[name].to(dtype) for name in ("x", "weight")}
    with torch.autocast(device, dtype, enabled=is_autocast):
        results = run(call)
        assert_equal(gradients(run, call, [upstream], ["residual"])[0], upstream)
    LINEAR.assert_results_match(results, rounded)


def test_the_gemm_adds_the_gradient_of_a_residual_that_is_the_input(device):
    call = LINEAR.make(device)
    x, upstream = call["x"].requires_grad_(), torch.randn_like(call["x"])
    output = freenorm.linear(x, call["weight"], residual=x)
    with OperatorCalls() as calls:
        (grad,) = torch.autograd.grad(output, x, upstream)
    assert "add" not in calls.order
    backward = {"x": upstream, "weight": call["weight"].T, "residual": upstream}
    LINEAR.assert_results_match([grad], backward)


@pytest.mark.parametrize("name", ["x", "residual"])
def test_a_nested_tensor_is_refused(name):
    call = LINEAR.make("cpu", options=["residual"])
    nested = torch.nested.as_nested_tensor(call[name].split(100), layout=torch.jagged)
    with pytest.raises(TypeError, match=f"^{name} is nested or sparse"):
        run(call | {name: nested})
