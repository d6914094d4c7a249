"""The backward pass of a norm that no GEMM follows."""

import pytest
import torch

from gradient_support import (
    assert_gradients_accurate,
    check_gradients,
    correlated_upstream,
    gradients,
)
from operations import OPERATIONS, OPTIONS
from support import VECTORS, misaligned, run

pytestmark = pytest.mark.usefixtures("through_the_operators")

# Teams of 4 to 512 threads, and rows in one, two and three segments, in chunks and not.
WIDTHS = [1, 7, 64, 72, 257, 768, 1152, 4104, 4105, 8192, 8200, 20000]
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


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    x = torch.empty(2**25 + 128, 64, device="cuda", dtype=torch.bfloat16).normal_()
    upstream = torch.empty_like(x).normal_().add_(x)
    (grad,) = gradients(run, {"x": x, "norm": "layer"}, [upstream])
    for rows in (slice(256), slice(-256, None)):
        assert_gradients_accurate([grad[rows]], {"x": x[rows], "norm": "layer"}, [upstream[rows]])
