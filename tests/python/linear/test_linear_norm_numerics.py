"""Inputs on which the bias, the residual or the gain of linear_norm could lose accuracy."""

import pytest
import torch

from support.baselines import assert_rounds_to, exact
from support.calls import alt, make_call
from support.linear_calls import make_call_with_product


@pytest.mark.parametrize("constant", [100.1, 10000.1])
def test_a_constant_row_gives_zeros(path, constant):
    call = make_call(path.device, 300, 64, 1000, norm="layer")
    call["x"].zero_()
    (output,) = path.run(call | {"bias": torch.full([1000], constant, device=path.device)})
    assert output.abs().max() < 1e-6


def test_a_zero_centered_gain_is_added_in_fp32(path, norm):
    call = make_call_with_product(path.device, alt(256), norm=norm)
    ones = call["x"].new_ones(256)
    call |= {"norm_weight": ones * 2.0**-9, "norm_bias": -ones, "zero_centered": True}
    assert_rounds_to(path.run(call)[0], exact(call)[0])


@pytest.mark.parametrize("fp32", [(), ("residual",)], ids=["narrow", "fp32"])
def test_the_residual_stream_passes_through_a_zero_weight_unchanged(path, norm, dtype, fp32):
    options = ("residual", "return_sum")
    call = make_call(path.device, norm=norm, dtype=dtype, options=options, fp32=fp32)
    call["weight"].zero_()
    assert torch.equal(path.run(call)[1], call["residual"])


@pytest.mark.parametrize("mean", [0.5, 1, 2, 100])
@pytest.mark.parametrize("scale", [2.0**-12, 1, 2.0**7])
def test_rows_of_every_mean_and_scale_side_by_side(path, norm, dtype, mean, scale):
    call = make_call(path.device, norm=norm, dtype=dtype, options=["residual"]) | {"eps": 1e-12}
    clean = path.run(call)[0]
    call["x"][::3] *= scale
    call["residual"][::3] = mean * scale
    assert torch.equal(path.check(call)[0][1::3], clean[1::3])
