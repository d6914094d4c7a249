"""Inputs on which a careless norm or activation loses its accuracy."""

import pytest
import torch

from support.attention import (
    AFFINE,
    CPU,
    OPERATOR,
    ORDERED,
    PORTABLE,
    TRANSPORTS,
    UNFUSED,
    assert_gradients_match,
    make_call,
    on_paths,
    upstream_for,
)
from support.baselines import ACTIVATIONS, assert_rounds_to
from support.calls import alt

pytestmark = on_paths(CPU, OPERATOR, UNFUSED, *TRANSPORTS, ORDERED, PORTABLE)


def with_rows(path, row, **options):
    call = make_call(path.device, heads=len(row) // 128, keys=16, outer_residual=False, **options)
    call["q"][:] = row.view(-1, 128).to(path.device)
    return call


def rows_of(path, call):
    return path.run(call)[0].flatten(1)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("scale", [2**-9, 1], ids=["near_zero", "far_from_zero"])
def test_scores(path, dtype, activation, scale):
    call = make_call(path.device, (70,), dtype=dtype, block={}, activation=activation, scale=scale)
    path.check(call)


@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "hardswish"])
def test_scores_whose_exponentials_overflow(path, activation):
    path.check(make_call(path.device, (70,), activation=activation, scale=1e6))


def test_fp16_products_that_overflow_before_they_are_scaled(path):
    call = make_call(path.device, keys=4, dtype=torch.float16, block={}, scale=2**-16)
    for name, value in [("q", 64), ("k", 16), ("v", 1)]:
        call[name].fill_(value)
    assert_rounds_to(path.run(call | {"activation": "relu"})[0], 8)


@pytest.mark.parametrize("heads", [1, 2, 5])
def test_attending_from_rows_with_a_large_mean(path, dtype, heads):
    path.check(with_rows(path, 1024 + 8 * alt(heads * 128), dtype=dtype))


@pytest.mark.parametrize("std", [2**-6, 1, 4])
@pytest.mark.parametrize("nudge", [-3, -1, 1, 3])
def test_rows_whose_rstd_all_round_the_same_way(path, nudge, std):
    """In bf16, the rounding of a row's factor would not average out."""
    call = make_call(path.device)
    rows = torch.nn.functional.layer_norm(torch.randn_like(call["q"].float()), (2, 128))
    call["q"] = (rows * std / (1 + nudge * 2**-8 * 0.98)).bfloat16()
    for share in (0.05, 1):
        path.check_training(call | {"v": call["v"] * share, "eps": 1e-9})


@pytest.mark.parametrize("mean", [0.3, 0.49, 0.51, 2, 20])
def test_a_row_off_its_centre_changes_no_other(path, mean):
    call = make_call(path.device, heads=1)
    call["q"] -= call["q"].mean()
    (before,) = path.run(call)
    call["q"][::3] += mean
    after = path.check(call)
    assert torch.equal(after[1::3], before[1::3])


def test_an_fp16_sum_that_overflows_before_the_post_norm(path):
    call = with_rows(path, torch.ones(256), dtype=torch.float16, pre_norm=None, scale=1)
    call["k"].fill_(1)
    call["v"][:] = 100 * alt(128, path.device)
    assert_rounds_to(rows_of(path, call), alt(256))


def test_gains_of_zero(path):
    gain = torch.tensor([0, -2, 2**-12, 3], device=path.device).repeat(64).bfloat16()
    call = make_call(path.device, keys=16, affine=AFFINE)
    call |= {"pre_norm_weight": gain, "post_norm_weight": gain.roll(1)}
    path.check_training(call)


@pytest.mark.parametrize("std", [64, 1024])
@pytest.mark.parametrize("outer", [False, True])
def test_a_large_residual_stream(path, dtype, std, outer):
    """It drowns the post-norm's rows in the output, and its gradient drowns the rest of q's."""
    call = make_call(path.device, keys=16, dtype=dtype, affine=AFFINE, outer_residual=outer)
    call["q"] *= std
    path.check_training(call)


@pytest.mark.parametrize("pre_norm", ["layer", "rms"])
def test_gradients_with_a_large_mean(path, dtype, pre_norm):
    options = {"affine": AFFINE, "pre_norm": pre_norm, "outer_residual": False}
    call = make_call(path.device, heads=3, dtype=dtype, **options)
    path.check_gradients(call | {"q": 1024 + 64 * call["q"]})


def test_gradients_of_rows_whose_rstd_squared_underflows(path):
    call = make_call(path.device, heads=2, post_norm=None, outer_residual=False)
    upstream = upstream_for(call) * 2**-16
    small = path.gradients(call | {"eps": 0}, upstream)[0]
    large = path.gradients(call | {"eps": 0, "q": call["q"] * 2**57}, upstream)[0]
    assert (large.double() * 2**57 - small).norm() < 2**-8 * small.double().norm()


@pytest.mark.parametrize("pre_norm", ["layer", "rms", None])
def test_gradients_where_one_value_dominates_each_row(path, dtype, pre_norm):
    """Its gradient is then a small difference, in which a rounding of the saved rows would show."""
    call = make_call(path.device, dtype=dtype, pre_norm=pre_norm, outer_residual=False)
    call["q"][:, 1, 5] = 100 + 10 * call["q"][:, 1, 5]
    call["v"] /= 8
    upstream = upstream_for(call)
    upstream[:, 1, 5] *= 8
    assert_gradients_match(path.gradients(call, upstream), call, upstream)
