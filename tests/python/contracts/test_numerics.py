"""Inputs on which a careless norm loses its accuracy."""

import pytest
import torch

from support.baselines import assert_rounds_to, exact
from support.calls import EVERYTHING, alt, make_call


def with_product(device, *terms, norm, dtype=torch.bfloat16):
    """A call whose every product row is the sum of `terms`, which no 16-bit type need hold."""
    weight = torch.zeros(len(terms[0]), 256, device=device, dtype=dtype)
    weight[:, : len(terms)] = torch.stack(terms, dim=1)
    return {"x": weight.new_ones(128, 256), "weight": weight, "norm": norm}


@pytest.mark.parametrize(("mean", "n"), [(4, 264), (8192, 256), (8192, 776)])
def test_a_large_mean_cancels_nothing(path, dtype, mean, n):
    call = with_product(path.device, torch.full([n], mean), alt(n), norm="layer", dtype=dtype)
    assert_rounds_to(path.run(call)[0], alt(n))


def test_a_large_mean_in_the_residual_cancels_nothing(path, dtype):
    call = with_product(path.device, alt(512), norm="layer", dtype=dtype)
    residual = call["x"].new_full([128, 512], 8192)
    assert_rounds_to(path.run(call | {"residual": residual, "return_sum": True})[0], alt(512))


@pytest.mark.parametrize("constant", [100.1, 10000.1])
def test_a_constant_row_gives_zeros(path, constant):
    call = make_call(path.device, 300, 64, 1000, norm="layer")
    call["x"].zero_()
    (output,) = path.run(call | {"bias": torch.full([1000], constant, device=path.device)})
    assert output.abs().max() < 1e-6


def test_tiles_with_different_means_merge(path, dtype):
    signs = torch.arange(512).ge(256) * 2.0 - 1
    call = with_product(path.device, 3 * signs, norm="layer", dtype=dtype)
    assert_rounds_to(path.run(call)[0], signs)


def test_fp16_squares_do_not_overflow(path, norm):
    x = (60000 * alt(256, path.device)).half().repeat(128, 1)
    call = {"x": x, "weight": torch.eye(256).to(x), "norm": norm}
    assert_rounds_to(path.run(call)[0], alt(256))


def test_an_fp16_product_may_exceed_fp16(path):
    x = torch.full([128, 1024], 200, dtype=torch.float16, device=path.device)
    call = {"x": x, "weight": x.new_full([256, 1024], 0.5), "norm": "rms"}
    assert_rounds_to(path.run(call)[0], 1)


def test_an_outlier_does_not_drown_its_neighbours(path, dtype):
    row = torch.ones(1024).index_fill(0, torch.tensor(300), 8192)
    call = with_product(path.device, row, norm="rms", dtype=dtype)
    assert_rounds_to(path.run(call)[0], exact(call)[0])


@pytest.mark.parametrize("exponent", [-10, -40, 50])
def test_tiny_and_huge_rows(path, norm, exponent):
    call = with_product(path.device, 2.0**exponent * alt(256), norm=norm)
    assert_rounds_to(path.run(call)[0], alt(256) / (1 + 1e-5 * 4.0**-exponent) ** 0.5)


def test_rows_of_zeros_stay_zero_with_finite_gradients(path, norm):
    call = make_call(path.device, norm=norm)
    x = call["x"].zero_().requires_grad_()
    (output,) = path.run(call)
    output.backward(torch.randn_like(output))
    assert not output.any()
    assert x.grad.isfinite().all()


def test_fp32_parameters_are_not_rounded(path, norm):
    call = with_product(path.device, alt(264), norm=norm)
    ones = torch.ones(264, device=path.device)
    call |= {"norm_weight": ones + 2.0**-9, "norm_bias": -ones}
    assert_rounds_to(path.run(call)[0], exact(call)[0])


def test_a_zero_centered_gain_is_added_in_fp32(path, norm):
    call = with_product(path.device, alt(256), norm=norm)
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


@pytest.mark.parametrize("name", ["x", "residual"])
@pytest.mark.parametrize("bits", [-1, 0x7FC0, 0x7F80], ids=["all_ones", "nan", "infinity"])
def test_a_bad_row_affects_no_other(path, norm, name, bits):
    call = make_call(path.device, 300, 256, 776, norm=norm, options=EVERYTHING)
    clean = path.run(call)
    call[name].view(torch.int16)[77, 5] = bits
    others = torch.arange(300) != 77
    for before, after in zip(clean, path.run(call), strict=True):
        assert torch.equal(before[others], after[others])
        assert not after[77].isfinite().all()
