"""A wrong option of a block gets an error that names it."""

import pytest
import torch

import freenorm
from freenorm._plan import forced
from support.blocks import FEATURES, NORMS_ALONE, make_block
from support.linear_calls import make_backward_call

B, T, K, N = 3, 5, 8, 16


def ones(*shape, **options):
    return torch.ones(shape, **{"dtype": torch.bfloat16} | options)


NO_SAMPLES = [(), (N + 1,), (B, N), (B, 1, 1, N), (1, T, N), (B + 1, 1, N), (B, 2, N), (B, 1, 2)]
MISTAKES = [
    *[("dropout", "dropout", value, ValueError) for value in (-0.1, 1.5, torch.nan)],
    *[("dropout", "dropout", value, TypeError) for value in (None, True, "0.1", ones(1))],
    *[("gate", "branch_scale", ones(*shape), ValueError) for shape in [*NO_SAMPLES, (1,)]],
    ("gate", "branch_scale", 0.5, TypeError),
    ("gate", "branch_scale", ones(N, dtype=torch.bool), TypeError),
    ("gate", "branch_scale", ones(N, device="meta"), ValueError),
    *[
        (feature, name, ones(*shape), ValueError)
        for feature, name in [("sample_weight", "norm_weight"), ("sample_bias", "norm_bias")]
        for shape in [*NO_SAMPLES, (B, 1, 1)]
    ],
    ("sample_weight", "norm_weight", ones(B, 1, N, dtype=torch.float16), TypeError),
    *[("branch_norm", "branch_norm", value, ValueError) for value in ("batch", True)],
    ("branch_norm", "branch_norm_weight", ones(B, 1, N), ValueError),
    ("branch_norm", "branch_norm_bias", ones(N - 1), ValueError),
    ("return_fp32", "return_fp32", 1, TypeError),
    ("joined", "joined", True, ValueError),
    ("joined", "gate_weight", ones(K, N), ValueError),
    ("joined", "gate_bias", ones(K), ValueError),
]


def assert_refused(block, name, error=ValueError, reason=""):
    name = name.removeprefix("norm_") if block.name in NORMS_ALONE else name
    for function in (lambda: block.run(block.call), block.explain):
        with pytest.raises(error, match=f"^{name} .*; expected.*{reason}"):
            function()


def make(name, *features):
    return make_block(name, "cpu", features, rows=(B, T), k=K, n=N)


@pytest.mark.parametrize("function", FEATURES)
def test_each_function_names_the_option(function):
    for feature, name, value, error in MISTAKES:
        if feature in FEATURES[function]:
            assert_refused(make(function, feature).changed(**{name: value}), name, error)


@pytest.mark.parametrize("name", ["branch_norm_weight", "branch_norm_bias"])
def test_a_branchs_parameter_needs_its_norm(name):
    assert_refused(make("linear_norm").changed(**{name: ones(N)}), name, reason="is None")


def test_a_joined_weight_has_two_halves():
    block = make("mlp", "joined").changed(up_weight=ones(2 * K + 1, K), up_bias=None)
    assert_refused(block, "up_weight", reason="an even number")


def test_the_second_norm_of_a_sandwich_has_no_samples():
    block = make("sandwich_mlp").changed(post_norm_weight=ones(B, 1, N))
    assert_refused(block, "post_norm_weight", reason="every sample")


@pytest.mark.parametrize("feature", ["dropout", "gate", "residual"])
def test_linear_has_a_branch_only_for_one_product(feature):
    block, name = make("linear", feature), "branch_scale" if feature == "gate" else feature
    assert_refused(block.changed(activation="relu"), name, reason="activation is 'relu'")
    several = block.changed(weight=[block.call["weight"]], bias=None)
    assert_refused(several, name, reason="weight is a sequence")


@pytest.mark.parametrize("name", ["norm_weight", "norm_bias"])
def test_fold_refuses_an_affine_for_each_sample(name):
    for shape in [(B, 1, K), (N, K)]:
        with pytest.raises(ValueError, match=f"^{name} has shape .* cannot be folded"):
            freenorm.fold(ones(N, K), norm="layer", **{name: ones(*shape)})


def test_linear_norm_backward_refuses_a_gain_for_each_sample():
    call = make_backward_call("cpu", B, K, N, norm="rms")
    with pytest.raises(ValueError, match=r"^norm_weight has shape .* no gain for each sample"):
        freenorm.linear_norm_backward(**call, norm_weight=ones(B, N))


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("feature", ["dropout", "layer_scale", "branch_norm", "sample_bias"])
def test_the_split_form_takes_no_option(feature):
    call = make("linear_norm_linear", feature, "residual", "return_sum").call
    with forced("fastest", split=True), pytest.raises(RuntimeError, match="split"):
        freenorm.linear_norm_linear(**call)
