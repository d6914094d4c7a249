"""rms_norm and layer_norm."""

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, assert_rounds_to, exact, unfused
from support.calls import alt, explain, misaligned
from support.operations import OPERATIONS
from support.paths import Path, kernels_run

OPTIONS = ("norm_weight", "norm_bias", "residual", "return_sum", "zero_centered")


def make_norm_call(device, rows, columns, *, options=OPTIONS, **settings):
    return OPERATIONS["norm"].make(device, rows, 1, columns, options=options, **settings)


def run(call):
    if not call["x"].is_cuda:
        return Path("cpu").run(call)
    assert explain(call).kernel == "the streaming norm"
    return Path("fastest").run(call)


def check(call):
    assert_accurate(run(call), exact(call), unfused(call))


@pytest.mark.parametrize("rows", [0, 3, 301])
@pytest.mark.parametrize(
    "columns", [0, 1, 7, 8, 72, 257, 1000, 1024, 2056, 4105, 8201, 16384, 40000]
)
def test_widths(device, norm, rows, columns):
    check(make_norm_call(device, rows, columns, norm=norm))


@pytest.mark.parametrize("options", [(), *[(name,) for name in OPTIONS]], ids="+".join)
def test_each_option(device, norm, dtype, options):
    check(make_norm_call(device, 50, 520, norm=norm, dtype=dtype, options=options))


@pytest.mark.parametrize("name", ["norm_weight", "norm_bias", "residual"])
def test_parameters_and_residual_may_be_fp32(device, dtype, name):
    check(make_norm_call(device, 50, 520, norm="layer", dtype=dtype, fp32=[name]))


@pytest.mark.parametrize("name", ["x", "norm_weight", "norm_bias", "residual"])
def test_misaligned_and_strided_tensors(device, name):
    call = make_norm_call(device, 50, 520, norm="layer")
    check(call | {name: misaligned(call[name])})
    check(call | {name: call[name].repeat_interleave(2, dim=-1)[..., ::2]})


def test_one_fp16_vector_whose_squares_overflow(device, norm):
    x = (60000 * alt(256, device)).half()
    assert_rounds_to(run({"x": x, "norm": norm})[0], alt(256))


def test_autocast_normalizes_before_it_rounds(device, dtype):
    with torch.autocast(device, dtype):
        (output,) = run({"x": 8192 + alt(256, device), "norm": "layer"})
    assert output.dtype == dtype
    assert_rounds_to(output, alt(256))


@pytest.mark.gpu
def test_one_kernel_runs():
    x = torch.randn(64, 512, device="cuda", dtype=torch.bfloat16)
    (kernel,) = kernels_run(lambda: freenorm.layer_norm(x, x[0], residual=x, return_sum=True))
    assert "streaming_norm" in kernel
