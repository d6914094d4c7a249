"""Rows on which a careless norm loses its accuracy, in calls that leave nothing but that norm."""

import torch

from support.baselines import assert_rounds_to
from support.calls import alt
from support.cases import HALF_DTYPES, NORMS, each_of, grid, on
from support.linear_calls import make_call_with_product
from support.operations import ATTENTION_WITH_NORMS, FUNCTIONS, OPERATIONS
from support.paths import TRAINING_PATHS

BF16 = [torch.bfloat16]
ISOLATED = [name for name in FUNCTIONS if OPERATIONS[name].norm_alone is not None]
WITH_A_RESIDUAL = [name for name in ISOLATED if "residual" in OPERATIONS[name].options]

# Every function gets one row of each kind. The other lists take more rows to each kernel.
EVERY_FUNCTION = on(ISOLATED, TRAINING_PATHS)
AFTER_A_GEMM = on("linear_norm", as_product=True)
BEFORE_A_GEMM = on("norm_linear", m=64)
BESIDE_A_GEMM = AFTER_A_GEMM + BEFORE_A_GEMM
BEFORE_ATTENTION = on(ATTENTION_WITH_NORMS, place="pre_norm")
AFTER_ATTENTION = on(ATTENTION_WITH_NORMS, place="post_norm")


def norm_of(case, *terms, norm, dtype=torch.bfloat16):
    """A call whose every result row is the norm of the sum of `terms`."""
    device, settings = case.path.device, {"norm": norm, "dtype": dtype}
    if "as_product" in case.settings:
        return make_call_with_product(device, *terms, **settings)
    return case.operation.make_norm_alone(device, sum(terms), **case.settings, **settings)


def assert_rows_round_to(case, call, expected):
    assert_rounds_to(case.path.run(call)[0].flatten(1), expected)


def exact_rows(case, call):
    return case.operation.exact(call)[0].flatten(1)


@each_of(
    grid(EVERY_FUNCTION, dtype=BF16, row=[(4, 1, 264), (1024, 8, 256)]),
    grid(AFTER_A_GEMM, dtype=HALF_DTYPES, row=[(4, 1, 264), (8192, 1, 256), (8192, 1, 776)]),
    grid(BEFORE_A_GEMM, dtype=HALF_DTYPES, row=[(1024, 8, 256), (1024, 8, 264)]),
    grid(BEFORE_ATTENTION, dtype=HALF_DTYPES, row=[(1024, 8, 128 * heads) for heads in (1, 2, 5)]),
)
def test_a_large_mean_cancels_nothing(case, dtype, row):
    mean, deviation, width = row
    call = norm_of(
        case, torch.full([width], mean), deviation * alt(width), norm="layer", dtype=dtype
    )
    # The unfused path rounds a product in bf16, as PyTorch does, which leaves such a row constant.
    is_lost = case.path.name == "unfused" and dtype == torch.bfloat16 and mean == 8192
    assert_rows_round_to(case, call, 0 if is_lost else alt(width))


@each_of(
    grid(on(WITH_A_RESIDUAL, TRAINING_PATHS), dtype=BF16, width=[256], return_sum=[False]),
    grid(AFTER_A_GEMM, dtype=HALF_DTYPES, width=[512], return_sum=[True]),
    grid(on("norm", m=300), dtype=HALF_DTYPES, width=[264, 40000], return_sum=[False]),
)
def test_a_sum_with_a_large_mean_is_not_rounded_before_the_norm(case, dtype, width, return_sum):
    call = norm_of(case, alt(width), norm="layer", dtype=dtype)
    call |= {
        "residual": call["x"].new_full([len(call["x"]), width], 8192),
        "return_sum": return_sum,
    }
    assert_rows_round_to(case, call, alt(width))


@each_of(
    grid(EVERY_FUNCTION + BEFORE_ATTENTION, dtype=BF16), grid(BESIDE_A_GEMM, dtype=HALF_DTYPES)
)
def test_parts_of_a_row_with_different_means_merge(case, dtype):
    signs = torch.tensor([-1.0, 1.0]).repeat_interleave(256)
    assert_rows_round_to(case, norm_of(case, 3 * signs, norm="layer", dtype=dtype), signs)


@each_of(
    grid(EVERY_FUNCTION + on("linear_norm") + BEFORE_A_GEMM + BEFORE_ATTENTION, norm=NORMS),
    grid(AFTER_ATTENTION, norm=["rms"]),
)
def test_fp16_squares_do_not_overflow(case, norm):
    call = norm_of(case, 60000 * alt(256), norm=norm, dtype=torch.float16)
    assert_rows_round_to(case, call, alt(256))


@each_of(
    grid(on("linear_norm"), weight=["weight"], outputs=[256]),
    grid(BEFORE_A_GEMM, weight=["weight"], outputs=[256]),
    grid(on("linear_norm_linear", TRAINING_PATHS), weight=["weight1"], outputs=[1024]),
    grid(on("mlp_norm", TRAINING_PATHS), weight=["down_weight"], outputs=[1024]),
    grid(on("norm_mlp", TRAINING_PATHS), weight=["up_weight"], outputs=[1024]),
)
def test_an_fp16_product_may_exceed_fp16(case, weight, outputs):
    call = norm_of(case, torch.full([1024], 200.0), norm="rms", dtype=torch.float16)
    call[weight] = call["x"].new_full([outputs, 1024], 0.5)
    assert_rows_round_to(case, call, 512 if case.operation.norm_is_first else 1)


@each_of(
    grid(EVERY_FUNCTION, norm=["rms"], dtype=BF16, column=[300]),
    grid(AFTER_A_GEMM, norm=["rms"], dtype=HALF_DTYPES, column=[300]),
    grid(BEFORE_A_GEMM, norm=NORMS, dtype=HALF_DTYPES, column=[0, 300]),
    grid(BEFORE_ATTENTION, norm=NORMS, dtype=BF16, column=[700]),
    grid(AFTER_ATTENTION, norm=["rms"], dtype=BF16, column=[700]),
)
def test_an_outlier_does_not_drown_its_neighbours(case, norm, dtype, column):
    row = torch.ones(1024).index_fill(0, torch.tensor(column), 8192)
    call = norm_of(case, row, norm=norm, dtype=dtype)
    (output,) = case.path.run(call)
    if norm == "rms":
        assert_rounds_to(output.flatten(1), row / 256)
    assert_rounds_to(output.flatten(1), exact_rows(case, call))


@each_of(
    grid(EVERY_FUNCTION + AFTER_ATTENTION, norm=["rms"], exponent=[-10]),
    grid(BESIDE_A_GEMM, norm=NORMS, exponent=[-10, -40, 50]),
    grid(BEFORE_ATTENTION, norm=NORMS, exponent=[-10]),
)
def test_tiny_and_huge_rows(case, norm, exponent):
    call = norm_of(case, 2.0**exponent * alt(256), norm=norm)
    assert_rows_round_to(case, call, alt(256) / (1 + 1e-5 * 4.0**-exponent) ** 0.5)


@each_of(grid(EVERY_FUNCTION))
def test_the_norm_of_zeros_is_zero(case):
    assert_rows_round_to(case, norm_of(case, torch.zeros(256), norm="layer"), 0)


@each_of(
    grid(EVERY_FUNCTION + BEFORE_ATTENTION, norm=["layer"], width=[256]),
    grid(AFTER_A_GEMM, norm=NORMS, width=[264]),
    grid(BEFORE_A_GEMM, norm=NORMS, width=[256]),
)
def test_an_fp32_gain_and_bias_that_nearly_cancel_are_not_rounded(case, norm, width):
    gain, bias = case.operation.norm_parameters
    ones = torch.ones(width, device=case.path.device)
    call = norm_of(case, alt(width), norm=norm) | {gain: ones + 2**-9, bias: -ones}
    expected = exact_rows(case, call)
    for each in (call, *(equivalent(call) for equivalent in case.operation.equivalents)):
        assert_rows_round_to(case, each, expected)
