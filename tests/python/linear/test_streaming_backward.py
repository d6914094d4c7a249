"""The backward pass of a norm that no GEMM follows."""

import pytest
import torch

from support.baselines import unfused
from support.calls import VECTORS, map_tensors, misaligned, run
from support.gradients import (
    assert_gradients_accurate,
    check_gradients,
    correlated_upstream,
    gradients,
)
from support.operations import OPERATIONS, OPTIONS

pytestmark = pytest.mark.usefixtures("through_the_operators")

# Teams of 4 to 512 threads, and rows in one block, a cluster and two passes, in chunks and not.
WIDTHS = [1, 7, 64, 72, 257, 768, 1152, 1792, 4104, 4105, 5120, 8192, 8200, 16384, 20000, 33000]
VARIANTS = {
    "plain": {"options": ()},
    "affine": {"options": VECTORS, "dtype": torch.float16},
    "everything": {"options": OPTIONS},
    "fp32": {"options": OPTIONS, "fp32": (*VECTORS, "residual"), "dtype": torch.float16},
}


def make(name, device, width, **settings):
    # A GPU takes about a million elements at once, so each block comes back for several more rows.
    elements = 8_000_000 if device == "cuda" else 100_000
    call = OPERATIONS[name].make(device, elements // max(width, 64) + 3, 64, width, **settings)
    # With a small eps, the few rows whose values nearly agree would make all of the error.
    return call | {"eps": 1.0} if width < 8 else call


def small_upstream(call):
    """Its sums over all the rows fit in fp16."""
    return [grad / 64 for grad in correlated_upstream(call)]


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("name", ["norm", "linear_norm"])
def test_each_block_takes_several_rows(device, name, norm, width, variant):
    call = make(name, device, width, norm=norm, **VARIANTS[variant])
    assert "norm_backward" in check_gradients(run, call, small_upstream(call))


@pytest.mark.parametrize("m", [1, 3, 133])
@pytest.mark.parametrize("width", [0, 72, 1152, 8200])
def test_fewer_rows_than_the_gpu_takes_at_once(device, norm, m, width):
    check_gradients(run, OPERATIONS["norm"].make(device, m, n=width, norm=norm, options=OPTIONS))


@pytest.mark.parametrize("width", [768, 8200])
def test_misaligned_rows_and_gradients(device, norm, width):
    call = make("norm", device, width, norm=norm, options=(*VECTORS, "return_sum"))
    upstream = [misaligned(grad) for grad in small_upstream(call)]
    check_gradients(run, call | {"x": misaligned(call["x"])}, upstream)


@pytest.mark.parametrize("name", ["norm", "linear_norm"])
def test_only_the_sum_is_used(device, name, norm):
    call = OPERATIONS[name].make(device, norm=norm, options=OPTIONS, fp32=["residual"])
    grad_sum = correlated_upstream(call)[1]
    (grad,) = gradients(lambda c: run(c)[1:], call, [grad_sum], ["residual"])
    assert torch.equal(grad, grad_sum)


def test_an_unused_output_gives_the_norms_bias_no_gradient(device):
    call = OPERATIONS["norm"].make(device, norm="layer", options=OPTIONS)
    call = map_tensors(torch.Tensor.requires_grad_, call)
    run(call)[1].sum().backward()
    assert call["residual"].grad.eq(1).all()
    assert call["norm_bias"].grad is None


@pytest.mark.parametrize("width", [1024, 8200])
@pytest.mark.parametrize("name", ["norm", "linear_norm"])
def test_one_value_of_the_residual_dominates_its_row_and_the_gradient(
    device, name, norm, dtype, width
):
    call = OPERATIONS[name].make(
        device, 64, 64, width, norm=norm, dtype=dtype, options=["residual"]
    )
    call["residual"][:, 0] = 3000 + 1000 * torch.rand(64)
    (output,) = unfused(call)
    check_gradients(run, call, [output + 0.03 * torch.randn_like(output)])


def test_a_large_fp32_residual_stream(path, norm, dtype):
    options = (*VECTORS, "residual", "return_sum")
    call = OPERATIONS["linear_norm"].make(
        path.device, norm=norm, dtype=dtype, options=options, fp32=(*VECTORS, "residual")
    )
    call["residual"] *= 64
    upstream = correlated_upstream(call)
    with path.forced():
        check_gradients(run, call, [upstream[0], torch.zeros_like(upstream[1])])


def test_one_row_with_any_stride(device, norm):
    call = OPERATIONS["norm"].make(device, 1, n=256, norm=norm, options=["return_sum"])
    upstream = [grad.as_strided((1, 256), (1, 1)) for grad in correlated_upstream(call)]
    check_gradients(run, call | {"x": call["x"].as_strided((1, 256), (1, 1))}, upstream)


@pytest.mark.gpu
def test_a_gradient_of_more_than_2_to_the_31_elements():
    x = torch.empty(2**25 + 128, 64, device="cuda", dtype=torch.bfloat16).normal_()
    upstream = torch.empty_like(x).normal_().add_(x)
    (grad,) = gradients(run, {"x": x, "norm": "layer"}, [upstream])
    for rows in (slice(256), slice(-256, None)):
        assert_gradients_accurate([grad[rows]], {"x": x[rows], "norm": "layer"}, [upstream[rows]])
