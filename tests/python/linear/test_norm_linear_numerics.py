"""Inputs on which normalizing after the product could lose accuracy."""

import pytest
import torch

from support.baselines import assert_accurate, assert_rounds_to, exact, unfused
from support.calls import VECTORS, alt, folded, make_pre_norm_call
from support.operations import OPERATIONS
from support.paths import PRE_NORM_PATHS

pytestmark = pytest.mark.parametrize("path", PRE_NORM_PATHS)


def through_identity(path, row, norm, dtype=torch.bfloat16):
    return OPERATIONS["norm_linear"].make_norm_alone(path.device, row, 64, norm=norm, dtype=dtype)


@pytest.mark.parametrize("k", [72, 1000, 4096])
@pytest.mark.parametrize("options", [(), VECTORS], ids=["plain", "affine"])
@pytest.mark.parametrize("weight_mean", [0, 0.05])
def test_a_mean_of_100_deviations(path, dtype, k, options, weight_mean):
    call = make_pre_norm_call(path.device, 64, k, norm="layer", dtype=dtype, options=options)
    call["x"] += 100
    call["weight"] += weight_mean
    path.check(call)
    assert_accurate(path.run(folded(call)), exact(call), unfused(call))


@pytest.mark.parametrize("constant", [0, 1, 10000])
def test_a_constant_row_gives_the_bias(path, dtype, constant):
    call = make_pre_norm_call(
        path.device, k=1000, norm="layer", dtype=dtype, options=["bias", "norm_weight"]
    )
    call["x"].fill_(constant)
    torch.testing.assert_close(path.run(call)[0], call["bias"].expand(61, 256), rtol=0, atol=1e-6)


@pytest.mark.parametrize("columns", [[0], [5, 2000], range(400)], ids=str)
@pytest.mark.parametrize("gain", [1, 0.002])
def test_massive_activations(path, norm, dtype, columns, gain):
    call = make_pre_norm_call(
        path.device, 64, 4096, norm=norm, dtype=dtype, options=["norm_weight"]
    )
    call["x"][:, columns] = 3000 + 100 * call["x"][:, columns]
    call["norm_weight"][list(columns)] = gain
    path.check(call)


def test_a_gain_does_not_overflow_the_largest_fp16_rows(path, norm):
    call = through_identity(path, 60000 * alt(256), norm, torch.float16)
    assert_rounds_to(
        path.run(call | {"norm_weight": call["x"].new_full([256], 3)})[0], 3 * alt(256)
    )


@pytest.mark.parametrize("options", [["norm_weight"], ["norm_weight", "transposed"]], ids="+".join)
@pytest.mark.parametrize(
    ("x_scale", "weight_scale", "gain"), [(1, 0.3, 2.0**-12), (2.0**-20, 2.0**12, 500)]
)
def test_a_folded_weight_may_leave_the_range_of_fp16(
    path, norm, options, x_scale, weight_scale, gain
):
    call = make_pre_norm_call(path.device, norm=norm, dtype=torch.float16, options=options)
    call["x"] *= x_scale
    call["weight"] *= weight_scale
    call["norm_weight"] *= gain
    assert path.check(call)[0].isfinite().all()
    assert_accurate(path.run(folded(call)), exact(call), unfused(call))


def test_an_fp32_bias_is_not_rounded(path):
    call = through_identity(path, -torch.ones(256), "rms") | {"eps": 0}
    bias = torch.full([256], 1 + 2.0**-9, device=path.device)
    assert_rounds_to(path.run(call | {"bias": bias})[0], 2.0**-9)


@pytest.mark.parametrize("zero_centered", [False, True])
def test_an_fp32_gain_is_not_rounded_before_it_is_used(path, zero_centered):
    # 1 + 2^-8 would round to 1. Times 1.5, it rounds up.
    call = through_identity(path, torch.tensor([1.5] * 64 + [0.0] * 80), "rms")
    call |= {"eps": 0, "zero_centered": zero_centered}
    call["norm_weight"] = torch.full([144], 2.0**-8 + (not zero_centered), device=path.device)
    call["weight"] *= 1.5
    assert (path.run(call)[0][:, :64] > 2.25).all()
