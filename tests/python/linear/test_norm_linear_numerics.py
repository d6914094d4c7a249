"""Inputs on which normalizing after the product could lose accuracy."""

import pytest
import torch

from support.baselines import assert_accurate, assert_rounds_to, exact, unfused
from support.calls import VECTORS, alt, folded, make_pre_norm_call
from support.paths import PRE_NORM_PATHS

pytestmark = pytest.mark.parametrize("path", PRE_NORM_PATHS)


def through_identity(path, row, norm, dtype=torch.bfloat16):
    x = row.to(path.device, dtype).repeat(64, 1)
    return {"x": x, "weight": torch.eye(len(row)).to(x), "norm": norm, "activation": None}


@pytest.mark.parametrize("k", [72, 1000, 4096])
@pytest.mark.parametrize("options", [(), VECTORS], ids=["plain", "affine"])
@pytest.mark.parametrize("weight_mean", [0, 0.05])
def test_a_mean_of_100_deviations(path, dtype, k, options, weight_mean):
    call = make_pre_norm_call(path.device, 64, k, norm="layer", dtype=dtype, options=options)
    call["x"] += 100
    call["weight"] += weight_mean
    path.check(call)
    assert_accurate(path.run(folded(call)), exact(call), unfused(call))


@pytest.mark.parametrize("k", [256, 264])
def test_a_large_mean_cancels_nothing(path, dtype, k):
    call = through_identity(path, 1024 + 8 * alt(k), "layer", dtype)
    assert_rounds_to(path.run(call)[0], alt(k))


def test_parts_of_a_row_with_different_means_merge(path, dtype):
    signs = torch.arange(512).ge(256) * 2.0 - 1
    assert_rounds_to(path.run(through_identity(path, 3 * signs, "layer", dtype))[0], signs)


@pytest.mark.parametrize("constant", [0, 1, 10000])
def test_a_constant_row_gives_the_bias(path, dtype, constant):
    call = make_pre_norm_call(
        path.device, k=1000, norm="layer", dtype=dtype, options=["bias", "norm_weight"]
    )
    call["x"].fill_(constant)
    torch.testing.assert_close(path.run(call)[0], call["bias"].expand(61, 256), rtol=0, atol=1e-6)


@pytest.mark.parametrize("column", [0, 300])
def test_an_outlier_does_not_drown_its_neighbours(path, norm, dtype, column):
    call = through_identity(
        path, torch.ones(1024).index_fill(0, torch.tensor(column), 8192), norm, dtype
    )
    assert_rounds_to(path.run(call)[0], exact(call)[0])


@pytest.mark.parametrize("columns", [[0], [5, 2000], range(400)], ids=str)
@pytest.mark.parametrize("gain", [1, 0.002])
def test_massive_activations(path, norm, dtype, columns, gain):
    call = make_pre_norm_call(
        path.device, 64, 4096, norm=norm, dtype=dtype, options=["norm_weight"]
    )
    call["x"][:, columns] = 3000 + 100 * call["x"][:, columns]
    call["norm_weight"][list(columns)] = gain
    path.check(call)


def test_fp16_squares_do_not_overflow(path, norm):
    call = through_identity(path, 60000 * alt(256), norm, torch.float16)
    assert_rounds_to(path.run(call)[0], alt(256))
    assert_rounds_to(
        path.run(call | {"norm_weight": call["x"].new_full([256], 3)})[0], 3 * alt(256)
    )


def test_an_fp16_product_may_exceed_fp16(path):
    x = torch.full([64, 1024], 200, dtype=torch.float16, device=path.device)
    call = {"x": x, "weight": x.new_full([256, 1024], 0.5), "norm": "rms", "activation": None}
    assert_rounds_to(path.run(call)[0], 512)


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


@pytest.mark.parametrize("exponent", [-10, -40, 50])
def test_tiny_and_huge_rows(path, norm, exponent):
    call = through_identity(path, 2.0**exponent * alt(256), norm)
    assert_rounds_to(path.run(call)[0], alt(256) / (1 + 1e-5 * 4.0**-exponent) ** 0.5)


def test_rows_of_zeros_stay_zero_with_finite_gradients(path, norm):
    call = make_pre_norm_call(path.device, norm=norm)
    x = call["x"].zero_().requires_grad_()
    (output,) = path.run(call)
    output.backward(torch.randn_like(output))
    assert not output.any()
    assert x.grad.isfinite().all()


def test_an_fp32_bias_is_not_rounded(path):
    call = through_identity(path, -torch.ones(256), "rms") | {"eps": 0}
    bias = torch.full([256], 1 + 2.0**-9, device=path.device)
    assert_rounds_to(path.run(call | {"bias": bias})[0], 2.0**-9)


def test_an_fp32_gain_and_bias_that_nearly_cancel(path, norm):
    ones = torch.ones(256, device=path.device)
    call = through_identity(path, alt(256), norm)
    call |= {"norm_weight": ones + 2.0**-9, "norm_bias": -ones}
    for each in (call, folded(call)):
        assert_rounds_to(path.run(each)[0], exact(call)[0])


@pytest.mark.parametrize("zero_centered", [False, True])
def test_an_fp32_gain_is_not_rounded_before_it_is_used(path, zero_centered):
    # 1 + 2^-8 would round to 1. Times 1.5, it rounds up.
    call = through_identity(path, torch.tensor([1.5] * 64 + [0.0] * 80), "rms")
    call |= {"eps": 0, "zero_centered": zero_centered}
    call["norm_weight"] = torch.full([144], 2.0**-8 + (not zero_centered), device=path.device)
    call["weight"] *= 1.5
    assert (path.run(call)[0][:, :64] > 2.25).all()


@pytest.mark.parametrize("bits", [-1, 0x7FC0, 0x7F80], ids=["all_ones", "nan", "infinity"])
def test_a_bad_row_affects_no_other(path, norm, bits):
    call = make_pre_norm_call(
        path.device, 60, 200, 776, norm=norm, options=VECTORS, activation="relu"
    )
    (clean,) = path.run(call)
    call["x"].view(torch.int16)[37, 5] = bits
    (spoiled,) = path.run(call)
    others = torch.arange(60) != 37
    assert torch.equal(clean[others], spoiled[others])
    assert spoiled[37].isnan().all()
