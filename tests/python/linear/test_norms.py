"""rms_norm and layer_norm."""

import pytest
import torch

import freenorm
from support.baselines import assert_rounds_to
from support.calls import alt, misaligned
from support.operations import OPERATIONS
from support.paths import NORM_PATHS, kernels_run

OPTIONS = ("norm_weight", "norm_bias", "residual", "return_sum", "zero_centered")


@pytest.fixture(params=NORM_PATHS)
def path(request):
    return request.param


def make_norm_call(device, rows, columns, *, options=OPTIONS, **settings):
    return OPERATIONS["norm"].make(device, rows, 1, columns, options=options, **settings)


@pytest.mark.parametrize("rows", [0, 3, 301])
@pytest.mark.parametrize(
    "columns", [0, 1, 7, 8, 72, 257, 1000, 1024, 2056, 4105, 8201, 16384, 40000]
)
def test_widths(path, norm, rows, columns):
    path.check(make_norm_call(path.device, rows, columns, norm=norm))


@pytest.mark.parametrize("name", ["x", "norm_weight", "norm_bias", "residual"])
def test_misaligned_and_strided_tensors(path, name):
    call = make_norm_call(path.device, 50, 520, norm="layer")
    path.check(call | {name: misaligned(call[name])})
    path.check(call | {name: call[name].repeat_interleave(2, dim=-1)[..., ::2]})


def test_one_fp16_vector_whose_squares_overflow(path, norm):
    x = (60000 * alt(256, path.device)).half()
    assert_rounds_to(path.run({"x": x, "norm": norm})[0], alt(256))


def test_autocast_normalizes_before_it_rounds(path, dtype):
    with torch.autocast(path.device, dtype):
        (output,) = path.run({"x": 8192 + alt(256, path.device), "norm": "layer"})
    assert output.dtype == dtype
    assert_rounds_to(output, alt(256))


@pytest.mark.gpu
def test_one_kernel_runs():
    x = torch.randn(64, 512, device="cuda", dtype=torch.bfloat16)
    (kernel,) = kernels_run(lambda: freenorm.layer_norm(x, x[0], residual=x, return_sum=True))
    assert "streaming_norm" in kernel
