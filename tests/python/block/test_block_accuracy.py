"""Each option of a block, alone and with others, forward and backward, against fp64."""

import random

import pytest
import torch

from support.blocks import (
    AFFINES,
    EVERYTHING,
    FEATURES,
    NORMS_ALONE,
    OPERATORS,
    PATHS,
    SCALES,
    WITH_A_BRANCH,
    make_block,
)
from support.calls import map_tensors
from support.gradients import results_and_gradients
from support.paths import FUSED, PLANNED, UNFUSED, Path, on_hopper

with_and_without_autocast = pytest.mark.parametrize(
    "is_autocast", [False, True], ids=["16_bits", "autocast"]
)
with_the_operators = pytest.mark.parametrize("path", PATHS[1:])
# The fused kernel takes neither samples of one row, nor every mix with a `post_residual`.
NOT_FORCED_TO_FUSE = ("token_scale", "post_residual")
ALONE = [
    (name, feature)
    for name, features in FEATURES.items()
    for feature in features
    if feature not in ("residual", "return_sum", "post_residual")
]


def suited_to(path, features):
    is_forced = path.name == "fused" and not set(features).isdisjoint(NOT_FORCED_TO_FUSE)
    return Path("fastest") if is_forced else path


@with_the_operators
@with_and_without_autocast
@pytest.mark.parametrize(("name", "feature"), ALONE)
def test_each_option_alone(path, name, feature, is_autocast):
    block = make_block(name, path.device, [feature, "residual"], is_autocast=is_autocast)
    block.check(suited_to(path, [feature]))


@pytest.mark.parametrize("path", PATHS)
@with_and_without_autocast
@pytest.mark.parametrize("name", FEATURES)
def test_all_options_together(path, name, is_autocast, norm):
    dtype = torch.float16 if norm == "rms" else torch.bfloat16
    make_block(name, path.device, norm=norm, dtype=dtype, is_autocast=is_autocast).check(path)


@with_the_operators
@with_and_without_autocast
@pytest.mark.parametrize("name", [name for name in FEATURES if "residual" in FEATURES[name]])
def test_a_branch_needs_no_residual(path, name, is_autocast):
    features = ["dropout", "layer_scale", "return_sum"]
    make_block(name, path.device, features, is_autocast=is_autocast).check(path)


@with_the_operators
@pytest.mark.parametrize(
    ("name", "feature"),
    [
        *[(name, "return_sum") for name in WITH_A_BRANCH],
        *[(name, "return_fp32") for name in FEATURES if "return_fp32" in FEATURES[name]],
    ],
)
def test_a_large_fp32_stream_keeps_a_small_branch(path, name, feature, dtype):
    block = make_block(name, path.device, ["residual", feature], dtype=dtype, is_autocast=True)
    stream = block.call["residual" if "residual" in block.call else "x"]
    stream *= 30
    block.check(path)
    _, upstream = block.upstream()
    stream[1, 3, 5] = 70000  # This is beyond fp16's range.
    assert all(each.isfinite().all() for each in block.step(path, [it / 64 for it in upstream]))


@with_the_operators
@pytest.mark.parametrize("feature", ["gate", "branch_norm", "return_fp32"])
@pytest.mark.parametrize("name", ["layer_norm", "linear_norm"])
def test_a_stream_with_a_large_mean(path, name, feature):
    block = make_block(name, path.device, ["residual", "return_sum", feature], is_autocast=True)
    block.call["residual"] += 8192
    block.check(path)


@with_the_operators
def test_a_branch_with_a_large_mean_is_normalized(path):
    block = make_block("linear_norm", path.device, ["residual", "branch_norm"])
    block.call["bias"] += 64
    block.check(path)


@with_the_operators
def test_zeros_in_the_scale_and_the_gains_have_gradients(path):
    block = make_block("linear_norm", path.device)
    block.call["branch_scale"][1] = 0
    for name in ("norm_weight", "branch_norm_weight"):
        block.call[name][..., ::4] = -1
    block.check(path)


@with_the_operators
@pytest.mark.parametrize("scale", ["drop_path", "token_scale"])
@pytest.mark.parametrize("others", [(), ("dropout", "branch_norm", "return_fp32")], ids=len)
@pytest.mark.parametrize("name", ["layer_norm", "linear_norm", "linear_norm_linear"])
def test_a_scale_that_the_norm_undoes_gets_no_noise_for_a_gradient(path, name, scale, others, norm):
    block = make_block(name, path.device, [scale, *others], norm=norm, is_autocast=True)
    block.call["branch_scale"].abs_().add_(0.25)
    path = suited_to(path, [scale])
    exact, arriving = block.upstream()
    wide = map_tensors(torch.Tensor.double, block.call)
    truth = results_and_gradients(block.written_out, wide, exact, ["branch_scale"])[-1]
    for wanted in (["branch_scale"], ["x", "branch_scale"]):
        assert (block.step(path, arriving, wanted)[-1] - truth).norm() <= 0.01 * truth.norm()
    block.call["branch_scale"][1] = 0
    block.check(path, is_rough=True)


TILES = [(128, 192), (128, 128)]


@with_and_without_autocast
@pytest.mark.parametrize(
    ("path", "n"),
    [
        pytest.param(Path(kind, tile), n, id=f"{kind}-{tile[1]}-{n}", marks=pytest.mark.hopper)
        for tile in TILES
        for kind, n in [("fused", tile[1] - 8), ("cluster", 776), ("global", 1160)]
    ],
)
@pytest.mark.parametrize("name", ["linear_norm", "sandwich_mlp"])
def test_rows_over_one_or_several_ctas(path, name, n, is_autocast, norm):
    settings = {"rows": (5, 136), "k": 200, "n": n, "norm": norm, "is_autocast": is_autocast}
    block = make_block(name, "cuda", **settings)
    if path.name == "cluster" and path.tile == (128, 192):
        # That tile has no room for both a cluster's mailbox and a branch's norm.
        with pytest.raises(RuntimeError, match="no kernel for this shape matches"):
            block.check(path)
        features = [each for each in EVERYTHING if each != "branch_norm"]
        block = make_block("linear_norm", "cuda", features, **settings)
    block.check(path)


@with_and_without_autocast
@pytest.mark.parametrize("path", [on_hopper(Path("fused", tile), str(tile[1])) for tile in TILES])
def test_each_tile_of_a_sum_with_no_norm(path, is_autocast, dtype):
    settings = {"rows": (5, 136), "n": 776, "dtype": dtype, "is_autocast": is_autocast}
    make_block("linear", "cuda", **settings).check(path)


@pytest.mark.parametrize("path", [UNFUSED, FUSED, on_hopper(Path("fused", sm_count=16), "16_sms")])
@pytest.mark.parametrize("name", ["linear_norm", "linear"])
def test_many_tiles_for_each_cta(path, name):
    make_block(name, "cuda", rows=(41, 500), n=392, is_autocast=True).check(path)


@pytest.mark.parametrize("path", [OPERATORS, UNFUSED, PLANNED])
@pytest.mark.parametrize("rows", [(70, 1), (2, 3, 13), (1, 70), (70,), (0, 5), (3, 0)], ids=str)
@pytest.mark.parametrize("name", ["layer_norm", "linear_norm", "norm_mlp"])
def test_any_number_of_rows_in_a_sample(path, name, rows):
    make_block(name, path.device, rows=rows, n=131).check(path, is_rough=True)


@pytest.mark.parametrize("path", [OPERATORS, PLANNED])
@pytest.mark.parametrize("name", ["layer_norm", "linear_norm_linear", "linear", "sandwich_mlp"])
def test_each_gradient_alone(path, name):
    block = make_block(name, path.device, n=136)
    _, upstream = block.upstream()
    together = dict(zip(block.tensors, block.step(path, upstream)[len(upstream) :], strict=True))
    for wanted, expected in together.items():
        found = block.step(path, upstream, [wanted])[-1]
        assert (found - expected).norm() <= 0.01 * expected.norm(), wanted


def draw_block(seed, device, *, is_fused):
    draw = random.Random(seed)
    name = draw.choice(list(FEATURES))
    features = [each for each in EVERYTHING if each not in (*SCALES, *AFFINES)]
    features = [each for each in [*features, "post_residual"] if draw.random() < 0.5]
    features += [draw.choice(SCALES), draw.choice(AFFINES)][draw.randint(0, 1) :]
    features = [each for each in features if not (is_fused and each in NOT_FORCED_TO_FUSE)]
    least, most = (128, 300) if is_fused else (1, 300 if device == "cuda" else 40)
    step = 8 if is_fused or draw.random() < 0.5 else 1
    # DropPath's gradient is one sum for each sample, which a norm can cancel to nothing but
    # rounding. It takes many such sums to tell how large the baseline's error is.
    samples = draw.randint(1, 4) * (16 if "drop_path" in features else 1)
    return make_block(
        name,
        device,
        features,
        rows=(samples, draw.randint(least, most)),
        k=draw.randrange(16, 200, step),
        n=draw.randrange(32, 1100 if device == "cuda" and name not in NORMS_ALONE else 200, step),
        norm=draw.choice(["rms", "layer"]),
        dtype=draw.choice([torch.bfloat16, torch.float16]),
        is_autocast=draw.random() < 0.5,
    )


@with_the_operators
@pytest.mark.random_cases(0.89)
def test_random_combinations(path, seed):
    block = draw_block(seed, path.device, is_fused=path.name == "fused")
    # With no affine for each sample, this is an ordinary call, whose fp32 input is never fused.
    is_ordinary = block.name == "norm_linear" and block.call["x"].shape[0] == 1
    block.check(Path("fastest") if is_ordinary and path.name == "fused" else path, is_rough=True)
