"""Rows that hold a NaN, an infinity or only zeros."""

import torch

from support.calls import EVERYTHING, VECTORS
from support.cases import NORMS, each_of, grid, on
from support.operations import ATTENTION_WITH_NORMS, CURVED, FUNCTIONS
from support.paths import TRAINING_PATHS

# The bits of bf16 values. Arithmetic never gives the NaN of all ones.
BITS = {"all_ones": -1, "nan": 0x7FC0, "infinity": 0x7F80, "minus_infinity": 0xFF80 - 2**16}
NANS_AND_INFINITY = ["all_ones", "nan", "infinity"]
NAN_AND_INFINITIES = ["nan", "infinity", "minus_infinity"]
ATTENTION = on(ATTENTION_WITH_NORMS, heads=3, keys=16)
SPOILABLE = [name for name in FUNCTIONS if name in CURVED]
# The index of the bad value, by operation. It is (77, 5) for any other.
PLACES = {"norm_linear": (37, 5)} | dict.fromkeys(ATTENTION_WITH_NORMS, (80, 1, 5))


def assert_only_one_row_differs(clean, spoiled, row):
    for before, after in zip(clean, spoiled, strict=True):
        others = torch.arange(len(before)) != row
        assert torch.equal(before[others], after[others])
        assert not after[row].isfinite().all()


@each_of(
    grid(on("norm", m=300, n=64), norm=NORMS, name=["x"], value=["nan"]),
    grid(
        on("linear_norm", m=300, k=256, n=776, options=EVERYTHING),
        norm=NORMS,
        name=["x", "residual"],
        value=NANS_AND_INFINITY,
    ),
    grid(
        on("norm_linear", m=60, k=200, n=776, options=VECTORS, activation="relu"),
        norm=NORMS,
        name=["x"],
        value=NANS_AND_INFINITY,
    ),
    grid(ATTENTION, norm=["layer"], name=["q"], value=NAN_AND_INFINITIES),
)
def test_a_bad_row_affects_no_other_in_inference(case, norm, name, value):
    call, place = case.make(norm=norm), PLACES.get(case.name, (77, 5))
    clean = case.check(call)
    call[name].view(torch.int16)[place] = BITS[value]
    spoiled = case.path.run(call)
    assert_only_one_row_differs(clean, spoiled, place[0])
    if case.name in ("norm", "norm_linear"):
        assert spoiled[0][place[0]].isnan().all()


@each_of(
    grid(
        on(SPOILABLE, TRAINING_PATHS, m=300, options=EVERYTHING, activation="silu", gated=True),
        value=["nan", "infinity"],
        place=[(77, 5)],
    ),
    grid(ATTENTION, value=NAN_AND_INFINITIES, place=[(80, 1, 5)]),
)
def test_a_bad_row_affects_no_other_in_training(case, value, place):
    call, name = case.make(norm="layer"), case.operation.input
    upstream = case.operation.upstream_for(call)
    clean = case.step(call, upstream, [name])
    call[name].view(torch.int16)[place] = BITS[value]
    assert_only_one_row_differs(clean, case.step(call, upstream, [name]), place[0])


GAINS = ["pre_norm_weight", "post_norm_weight"]


@each_of(
    grid(on("linear_norm", m=128, k=256, n=256), norm=NORMS, wanted=[["x"]]),
    grid(on("norm_linear", m=61, k=256, n=256), norm=NORMS, wanted=[["x"]]),
    grid(
        on(ATTENTION_WITH_NORMS, keys=16, outer_residual=False, affine=GAINS),
        norm=["layer"],
        wanted=[["q", "k", "v", *GAINS]],
    ),
)
def test_rows_of_zeros_stay_zero_with_finite_gradients(case, norm, wanted):
    call = case.make(norm=norm)
    call[case.operation.input].zero_()
    (inferred,) = case.path.run(call)
    trained, *grads = case.step(call, [torch.randn_like(inferred)], wanted)
    assert not inferred.any()
    assert not trained.any()
    assert all(grad.isfinite().all() for grad in grads)
