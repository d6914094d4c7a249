"""Widths that are odd or empty, and GPUs with few SMs."""

from dataclasses import replace

import pytest
import torch

from support import attention
from support.calls import EVERYTHING, VECTORS
from support.cases import HALF_DTYPES, each_of, grid, on
from support.operations import OPERATIONS, OPTIONS, SHORT_KEYS, TWO_LINEARS
from support.paths import CPU, FUSED, PLANNED, TRAINING_PATHS, BothPasses

BACKWARD = "linear_norm_backward"
BACKWARD_OPTIONS = OPERATIONS[BACKWARD].options
ODD_WIDTHS = [1, 7, 72, 257, 1000, 2056, 3584, 4104]
EMPTY_SHAPES = [(0, 256, 256), (5, 0, 256), (5, 256, 0)]
ANY_WIDTH = [CPU, PLANNED]
WHOLE_STEP = {"norm": "layer", "options": EVERYTHING, "activation": "silu", "gated": True}

OPERATORS, BOTH_UNFUSED, BOTH_FUSED = TRAINING_PATHS
BOTH_PLANNED = pytest.param(BothPasses("fastest"), id="both_planned", marks=pytest.mark.gpu)
PLANNED_ON_HOPPER = pytest.param(*PLANNED.values, id="planned", marks=pytest.mark.hopper)
BOTH_PLANNED_ON_HOPPER = pytest.param(
    *BOTH_PLANNED.values, id="both_planned", marks=pytest.mark.hopper
)

small_gpus = pytest.mark.parametrize("sm_count", [8, 9, 78])


@each_of(
    grid(
        on(["linear_norm", "norm_linear", "linear"], ANY_WIDTH, m=33)
        + on("norm_linear", ANY_WIDTH, m=130, activation="silu"),
        width=ODD_WIDTHS,
        options=[(), OPTIONS],
    ),
    grid(
        on(BACKWARD, ANY_WIDTH, m=33),
        width=[1, 7, 72, 257, 1000, 2056, 4104, 4105, 8200],
        options=[(), BACKWARD_OPTIONS],
    ),
)
def test_odd_widths_of_one_linear(case, norm, width, options):
    case.check(case.make(k=width, n=256, norm=norm, options=options))
    if case.name == BACKWARD and width == 1:
        # The gradient of a row of one value would be no more than rounding errors.
        options = options or ["grad_sum"]
    case.check(case.make(k=256, n=width, norm=norm, options=options))


@each_of(
    grid(on(TWO_LINEARS, [OPERATORS, BOTH_UNFUSED, BOTH_PLANNED], **WHOLE_STEP), width=ODD_WIDTHS)
)
def test_odd_widths_of_two_linears_in_training(case, width):
    case.check_step(case.make(m=33, k=width, n=72, p=72))
    case.check_step(case.make(m=33, k=72, n=width, p=72))
    if case.name == "mlp_norm":  # P is the width of its norm.
        case.check_step(case.make(m=33, k=72, n=72, p=width))


@pytest.mark.parametrize("shape", EMPTY_SHAPES, ids=str)
@each_of(
    grid(on(["linear_norm", "linear"], ANY_WIDTH), dtype=[torch.bfloat16], options=[EVERYTHING]),
    grid(on("norm_linear", ANY_WIDTH), dtype=HALF_DTYPES, options=[VECTORS]),
    grid(on(BACKWARD, ANY_WIDTH), dtype=[torch.bfloat16], options=[(), BACKWARD_OPTIONS]),
)
def test_empty_dimensions(case, norm, dtype, shape, options):
    m, k, n = shape
    case.check_with_equivalents(case.make(m=m, k=k, n=n, norm=norm, dtype=dtype, options=options))


@pytest.mark.parametrize(("m", "width"), [(1, 768), (129, 1280), (385, 1800)])
@each_of(grid(on(["norm_linear", *TWO_LINEARS], [OPERATORS, BOTH_FUSED], **WHOLE_STEP)))
def test_uneven_clusters_in_training(case, m, width):
    k, n = (width, 72) if case.name == "norm_linear" else (72, width)
    last = {"p": 72} if case.name == "linear_norm_linear" else {}
    case.check_step(case.make(m=m, k=k, n=n, **last))


def with_sms(case, sm_count):
    return case._replace(path=replace(case.path, sm_count=sm_count))


@small_gpus
@each_of(
    grid(on(["linear_norm", BACKWARD], [PLANNED_ON_HOPPER]), m=[3000], n=[64, 768, 2048, 4096]),
    # A row that is wider than 2048 takes more than 8 CTAs.
    grid(on(["linear_norm", BACKWARD], [FUSED]), m=[3000], n=[64, 768, 2048]),
    grid(on("norm_linear", [FUSED], options=VECTORS), m=[1, 129, 385, 3000], n=[(768, 1280, 1800)]),
)
def test_one_pass_on_a_small_gpu(case, sm_count, m, n, norm):
    with_sms(case, sm_count).check(case.make(m=m, k=256, n=n, norm=norm))


UNEVEN = {
    "lengths": (1, 127, 128, 129, 0, 1025),
    "heads": 3,
    "keys": 100,
    "affine": attention.AFFINE,
}


@small_gpus
@each_of(
    grid(on(TWO_LINEARS, [BOTH_PLANNED_ON_HOPPER, BOTH_FUSED], m=3000, k=768, n=768, **WHOLE_STEP)),
    # With few SMs each CTA takes whole sequences, and with many they split them.
    grid(on(SHORT_KEYS, [attention.CPU, *attention.TRANSPORTS], **UNEVEN)),
)
def test_training_on_a_small_gpu(case, sm_count):
    with_sms(case, sm_count).check_step(case.make())
