"""linear_norm_linear, forward and backward."""

import pytest
import torch

from support.baselines import ACTIVATIONS, unfused
from support.calls import VECTORS, explain, map_tensors, run
from support.gradients import (
    assert_gradients_accurate,
    check_both_directions,
    check_gradients,
    correlated_upstream,
    gradients,
    tensors_of,
)
from support.linear_calls import make_linear_norm_linear_call
from support.operations import OPERATIONS
from support.paths import CPU, PLANNED

OPTIONS = OPERATIONS["linear_norm_linear"].options
with_operators = pytest.mark.usefixtures("through_the_operators")


def make(device, m=200, k=136, n=392, p=72, *, options=OPTIONS, **settings):
    return make_linear_norm_linear_call(device, m, k, n, p, options=options, **settings)


@with_operators
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("m", [33, 600])
def test_each_activation_forward_and_backward(device, dtype, activation, m):
    call = make(device, m, norm="layer", dtype=dtype, activation=activation)
    check_both_directions(call)


@with_operators
@pytest.mark.parametrize(
    "shape",
    [
        (200, 7, 392, 72),
        (200, 136, 257, 72),
        (200, 136, 392, 7),
        (200, 64, 4104, 72),
        (0, 136, 392, 72),
        (200, 0, 392, 72),
        (200, 136, 0, 72),
        (200, 136, 392, 0),
    ],
    ids=str,
)
def test_each_of_the_four_dimensions_odd_or_empty(device, norm, shape):
    check_both_directions(make(device, *shape, norm=norm))


@with_operators
@pytest.mark.parametrize(
    "variant",
    [
        {"options": ()},
        {"options": ("residual", "return_sum")},
        {},
        {"fp32": VECTORS},
    ],
    ids=["plain", "residual", "everything", "fp32"],
)
def test_the_norm_fuses_in_both_directions(path, norm, dtype, variant):
    with path.forced(), path.forced(backward=True):
        operators = check_gradients(run, make(path.device, norm=norm, dtype=dtype, **variant))
    assert "linear_norm_backward" in operators
    assert "norm_backward" not in operators


@with_operators
def test_an_fp32_stream_takes_the_streaming_backward_pass(path, norm, dtype):
    call = make(path.device, norm=norm, dtype=dtype, fp32=(*VECTORS, "residual"))
    with path.forced():
        assert check_gradients(run, call) == {"norm_backward", "norm_linear", "product"}


@with_operators
@pytest.mark.parametrize("fp32", [(), (*VECTORS, "residual")], ids=["narrow", "fp32"])
def test_few_rows_take_the_streaming_backward_pass(device, norm, dtype, fp32):
    call = make(device, 100, norm=norm, dtype=dtype, fp32=fp32)
    assert "norm_backward" in check_gradients(run, call)


@with_operators
@pytest.mark.parametrize("m", [100, 200])
@pytest.mark.parametrize("used", [0, 1], ids=["output", "sum"])
def test_what_feeds_only_an_unused_result_gets_no_gradient(device, norm, m, used):
    call = make(device, m, norm=norm, activation="gelu")
    upstream = [correlated_upstream(call)[used]]
    wanted = ["x", "weight1", "bias1", "residual"] if used else tensors_of(call)
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), call)
    run(leaves)[used].backward(upstream[0])
    assert [name for name in tensors_of(call) if leaves[name].grad is not None] == wanted
    grads = [leaves[name].grad for name in wanted]
    assert_gradients_accurate(grads, call, upstream, wanted, lambda c: [unfused(c)[used]])


@with_operators
@pytest.mark.parametrize("m", [100, 200])
def test_an_fp32_streams_gradient_is_not_rounded(device, norm, m):
    call = make(device, m, norm=norm, fp32=["residual"])
    grad, grad_sum = correlated_upstream(call)
    assert torch.equal(gradients(run, call, [grad.zero_(), grad_sum])[-1], grad_sum)


@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_explain_tells_of_both_halves(path):
    plan = explain(make(path.device, n=257, norm="rms"))
    assert not plan.fused
    on_a_gpu = "cuBLASLt, then the streaming norm; then cuBLASLt"
    assert plan.kernel == ("PyTorch operators" if path.name == "cpu" else on_a_gpu)


@pytest.mark.hopper
def test_explain_says_that_the_first_half_fuses():
    plan = explain(make("cuda", 65536, 256, 256, 256, norm="rms", options=()))
    assert plan.fused
    assert plan.kernel.startswith("GEMM with a post-norm epilogue")
