"""Autograd through norm_linear."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from gradient_support import (
    check_autocast,
    check_checkpointing,
    check_every_subset,
    check_gradients,
    correlated_upstream,
    gradients,
)
from support import (
    ACTIVATIONS,
    PRE_NORM_PATHS,
    VECTORS,
    assert_accurate,
    folded,
    make_pre_norm_call,
    map_tensors,
    run,
    unfused,
)

pytestmark = pytest.mark.usefixtures("through_the_operators")

TENSORS = ("x", "weight", *VECTORS)


@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_against_finite_differences(check, norm, activation):
    options = (*VECTORS, "zero_centered") if activation else ()
    call = make_pre_norm_call(
        "cpu", 3, 4, 5, norm=norm, dtype=torch.float64, options=options, activation=activation
    )
    names = [name for name in TENSORS if name in call]
    leaves = [call[name].requires_grad_() for name in names]
    assert check(lambda *tensors: run(call | dict(zip(names, tensors, strict=True))), leaves)


@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize("activation", [None, "gelu"])
@pytest.mark.parametrize("fp32", [(), VECTORS], ids=["narrow", "fp32"])
def test_gradients_match_fp64(path, norm, dtype, activation, fp32):
    call = make_pre_norm_call(
        path.device,
        64,
        1024,
        (1024, 72),
        norm=norm,
        dtype=dtype,
        options=VECTORS,
        fp32=fp32,
        activation=activation,
    )
    with path.forced():
        check_gradients(run, call, correlated_upstream(call))


def test_a_folded_weight_passes_a_gradient_to_x(device, norm, dtype):
    call = make_pre_norm_call(device, norm=norm, dtype=dtype, options=VECTORS, activation="silu")
    upstream = correlated_upstream(call)
    exact = gradients(unfused, map_tensors(torch.Tensor.double, call), upstream, ["x"])
    baseline = gradients(unfused, call, upstream, ["x"])
    assert_accurate(gradients(run, folded(call), upstream, ["x"]), exact, baseline)


def test_an_unused_output_and_an_absent_bias(device, norm):
    call = make_pre_norm_call(device, n=(64, 72, 8), norm=norm, options=VECTORS)
    call["bias"][0] = None
    leaves = map_tensors(torch.Tensor.requires_grad_, call)
    first, second, _ = run(leaves)
    (first.sum() + second.sum()).backward()
    assert [weight.grad is None for weight in leaves["weight"]] == [False, False, True]
    assert leaves["bias"][1].grad.eq(61).all()


def test_a_zero_gain(device, norm):
    call = make_pre_norm_call(device, norm=norm, options=VECTORS)
    call["norm_weight"] = torch.tensor([0, -2, 2.0**-12, 3]).repeat(64).to(call["x"])
    check_gradients(run, call, correlated_upstream(call))


@pytest.mark.parametrize("strides", [(0, 0), (0, 1), (1, 128), (512, 2)], ids=str)
def test_strided_upstream_gradients_are_read_and_not_modified(device, norm, strides):
    call = make_pre_norm_call(device, 128, norm=norm, options=VECTORS)
    strided = torch.randn(128 * 512).to(call["x"]).as_strided((128, 256), strides)
    packed = strided.contiguous()
    torch.testing.assert_close(
        gradients(run, call, [strided]), gradients(run, call, [packed]), rtol=0.02, atol=0.02
    )
    assert torch.equal(strided, packed)


def test_long_sums_are_taken_in_fp32(device, norm):
    call = make_pre_norm_call(device, 4096, 64, 64, norm=norm, options=["bias", "norm_bias"])
    call["weight"] = torch.eye(64).to(call["x"])
    grads = gradients(run, call, [torch.ones(4096, 64, device=device)], ["bias", "norm_bias"])
    assert torch.stack(grads).eq(4096).all()


def test_no_rows_give_zero_parameter_gradients(device, norm):
    call = make_pre_norm_call(device, 0, norm=norm, options=VECTORS, activation="gelu")
    for name, grad in zip(TENSORS, gradients(run, call, unfused(call)), strict=True):
        assert grad.shape == call[name].shape
        assert not grad.any()


@pytest.mark.parametrize("activation", [None, "relu2"])
def test_every_subset_of_leaves_gets_the_same_gradients(device, activation):
    call = make_pre_norm_call(
        device, 16, 16, 16, norm="layer", options=VECTORS, activation=activation
    )
    check_every_subset(call, TENSORS)


@pytest.mark.parametrize(
    ("wanted", "gemms"), [(["bias"], 0), (["x"], 1), (["weight"], 1), (TENSORS, 2)]
)
def test_frozen_tensors_cost_no_gemm(wanted, gemms):
    call = make_pre_norm_call("cpu", 16, 16, 16, norm="rms", options=VECTORS)
    (output,) = run(call | {name: call[name].requires_grad_() for name in wanted})
    with FlopCounterMode(display=False) as counter:
        output.sum().backward()
    assert counter.get_total_flops() == gemms * 2 * 16**3


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_and_retained_graphs_change_nothing(device, norm, reentrant):
    call = make_pre_norm_call(device, norm=norm, options=VECTORS, activation="gelu")
    check_checkpointing(call, reentrant)


def test_autocast_follows_each_region_and_gives_fp32_gradients(device):
    call = make_pre_norm_call(device, norm="layer", dtype=torch.float32, options=VECTORS)
    check_autocast(call, device)
