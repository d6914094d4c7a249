"""Autograd through linear_norm and the norms."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import freenorm
from gradient_support import (
    TENSORS,
    check_autocast,
    check_checkpointing,
    check_every_subset,
    check_gradients,
    correlated_upstream,
    gradients,
)
from support import (
    EVERYTHING,
    MATRICES,
    VECTORS,
    Path,
    assert_accurate,
    make_call,
    map_tensors,
    run,
    unfused,
)

pytestmark = pytest.mark.usefixtures("through_the_operators")


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize("options", [(), (*EVERYTHING, "zero_centered")], ids=["plain", "all"])
def test_linear_norm_against_finite_differences(check, norm, options):
    call = make_call("cpu", 3, 4, 5, norm=norm, dtype=torch.float64, options=options)
    names = [name for name in TENSORS if name in call]
    leaves = [call[name].requires_grad_() for name in names]
    assert check(lambda *tensors: run(call | dict(zip(names, tensors, strict=True))), leaves)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
def test_norms_against_finite_differences(check):
    shapes = [(2, 3, 5), (5,), (5,), (2, 3, 5)]
    leaves = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]

    def both(x, weight, bias, residual):
        return (
            freenorm.rms_norm(x[0, 0], weight, zero_centered=True),
            *freenorm.layer_norm(x, weight, bias, residual=residual, return_sum=True),
        )

    assert check(both, leaves)


@pytest.mark.parametrize("fp32", [(), (*VECTORS, "residual")], ids=["narrow", "fp32"])
def test_gradients_match_fp64(path, norm, dtype, fp32):
    call = make_call(
        path.device, 200, 136, 1024, norm=norm, dtype=dtype, options=EVERYTHING, fp32=fp32
    )
    with path.forced():
        check_gradients(run, call, correlated_upstream(call))


def test_gradients_of_the_norm_alone_match_fp64(device, dtype):
    options = ("norm_weight", "norm_bias", "residual", "return_sum")
    call = make_call(device, 64, 1024, 1024, norm="layer", dtype=dtype, options=options)
    del call["weight"]

    def alone(c):
        return freenorm.layer_norm(
            c["x"], c["norm_weight"], c["norm_bias"], residual=c["residual"], return_sum=True
        )

    check_gradients(alone, call, correlated_upstream(call))


def test_a_zero_gain(device, norm):
    call = make_call(device, norm=norm, options=VECTORS)
    call["norm_weight"] = torch.tensor([0, -2, 2.0**-12, 3]).repeat(64).to(call["x"])
    check_gradients(run, call, correlated_upstream(call))


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 128), (512, 2)], ids=str)
def test_strided_upstream_gradients(device, norm, strides):
    call = make_call(device, norm=norm, options=VECTORS)
    strided = torch.randn(128 * 512).to(call["x"]).as_strided((128, 256), strides)
    packed = gradients(run, call, [strided.contiguous()])
    torch.testing.assert_close(gradients(run, call, [strided]), packed, rtol=0.02, atol=0.02)


def test_long_sums_are_taken_in_fp32(device, norm):
    call = make_call(device, 4096, 64, 64, norm=norm, options=["norm_bias"])
    (grad,) = gradients(run, call, [torch.ones(4096, 64, device=device)], ["norm_bias"])
    assert grad.eq(4096).all()


def test_no_rows_give_zero_parameter_gradients(device, norm):
    call = make_call(device, 0, norm=norm, options=EVERYTHING)
    for name, grad in zip(TENSORS, gradients(run, call, unfused(call)), strict=True):
        assert grad.shape == call[name].shape
        assert not grad.any()


def test_every_subset_of_leaves_gets_the_same_gradients(device):
    call = make_call(device, 16, 16, 16, norm="layer", options=EVERYTHING)
    check_every_subset(call, TENSORS)


@pytest.mark.parametrize(
    ("wanted", "gemms"), [(["norm_bias"], 0), (["bias"], 1), (["x"], 2), (["x", "weight"], 3)]
)
def test_frozen_tensors_cost_no_gemm(wanted, gemms):
    call = make_call("cpu", 16, 16, 16, norm="rms", options=VECTORS)
    (output,) = run(call | {name: call[name].requires_grad_() for name in wanted})
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    assert counter.get_total_flops() == gemms * 2 * 16**3


def test_a_shared_upstream_gradient_is_not_modified(device, norm):
    call = make_call(device, norm=norm, options=MATRICES)
    upstream = correlated_upstream(call)
    before = upstream[0].clone()

    def twice(function):
        return lambda c: (function(c)[0] + function(c | {"eps": 1.0})[0] + c["residual"],)

    exact = gradients(twice(unfused), map_tensors(torch.Tensor.double, call), upstream)
    baseline = gradients(twice(unfused), call, upstream)
    assert_accurate(gradients(twice(run), call, upstream), exact, baseline)
    assert torch.equal(upstream[0], before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_retained_graphs_change_nothing(device, norm, reentrant):
    call = make_call(device, norm=norm, options=VECTORS)
    check_checkpointing(call, reentrant)


def test_second_order_gradients_in_16_bits(device, norm):
    call = make_call(device, norm=norm)
    (upstream,) = correlated_upstream(call)

    def first_order(function):
        def run(c):
            grad = upstream.to(c["x"].dtype)
            return torch.autograd.grad(function(c), c["x"], grad, create_graph=True)

        return run

    direction = [torch.randn_like(call["x"])]
    exact = gradients(first_order(unfused), map_tensors(torch.Tensor.double, call), direction)
    for grad, truth in zip(gradients(first_order(run), call, direction), exact, strict=True):
        assert (grad - truth).norm() < 0.02 * truth.norm()


def test_autocast_follows_each_region_and_gives_fp32_gradients(device):
    call = make_call(device, norm="layer", dtype=torch.float32, options=VECTORS)
    check_autocast(call, device)


def test_the_cpu_path_differentiates_too(monkeypatch, norm):
    monkeypatch.undo()
    call = make_call("cpu", norm=norm, options=EVERYTHING)
    check_gradients(Path("cpu").run, call, correlated_upstream(call))
