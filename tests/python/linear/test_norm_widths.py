"""A norm alone, forward and backward, on either side of each width at which its kernels change."""

import pytest
import torch

from support.baselines import assert_accurate, exact, unfused
from support.calls import VECTORS, map_tensors, run
from support.gradients import assert_gradients_accurate, correlated_upstream, results_and_gradients
from support.guard_bands import GuardBands
from support.operations import OPERATIONS, OPTIONS

pytestmark = pytest.mark.usefixtures("through_the_operators")

# A ragged row has up to 15 columns more than its chunks, so its limits are 15 higher.
ALIGNED = [256, 264, 512, 768, 1152, 4104, 16384, 16392, 24576, 24584, 32768, 32776]
RAGGED = [63, 65, 130, 1001, 1004, 1039, 1041, 4097, 8207, 8209, 16399, 16401, 32783, 32785]
# The first three keep their rows packed.
VARIANTS = {
    "plain": {"options": ()},
    "affine": {"options": VECTORS, "dtype": torch.float16},
    "fp32_vectors": {"options": (*VECTORS, "zero_centered"), "fp32": VECTORS},
    "residual": {"options": OPTIONS},
    "fp32_residual": {"options": OPTIONS, "fp32": (*VECTORS, "residual"), "dtype": torch.float16},
}


def make(device, rows, width, **settings):
    return OPERATIONS["norm"].make(device, rows if device == "cuda" else 9, n=width, **settings)


def check_between_guard_bands(call):
    bands = GuardBands(call["x"].device.type)
    upstream = [grad / 64 for grad in correlated_upstream(call)]  # Their sums fit in fp16.
    placed, placed_upstream = map_tensors(bands.input, (call, upstream))
    with bands.around_allocations():
        found = results_and_gradients(run, placed, placed_upstream)
    bands.assert_intact()
    assert_accurate(found[: len(upstream)], exact(call), unfused(call))
    assert_gradients_accurate(found[len(upstream) :], call, upstream)


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("width", ALIGNED + RAGGED)
def test_many_rows(device, width, variant):
    """Each CTA of the backward pass takes more rows than it has stages."""
    rows = max(4_000_000 // width, 256) + 3
    check_between_guard_bands(make(device, rows, width, norm="layer", **VARIANTS[variant]))


@pytest.mark.parametrize("variant", ["affine", "residual"])
@pytest.mark.parametrize("rows", [1, 11])
@pytest.mark.parametrize("width", [72, 79, 1001, 4097, 20001, 32768])
def test_few_rows(device, width, rows, variant):
    check_between_guard_bands(make(device, rows, width, norm="rms", **VARIANTS[variant]))


@pytest.mark.parametrize("width", [1001, 1152, 32768])
def test_some_rows_have_a_large_mean(device, width):
    call = make(device, 300, width, norm="layer", dtype=torch.float16, options=VECTORS)
    call["x"][::3] += 1000
    assert_accurate(run(call), exact(call), unfused(call))


@pytest.mark.parametrize("variant", ["affine", "residual"])
@pytest.mark.parametrize("width", [1001, 8211])
def test_a_ragged_row_takes_nothing_from_the_rows_beside_it(device, width, variant):
    call = make(device, 300, width, norm="layer", **VARIANTS[variant])
    upstream = correlated_upstream(call)
    clean = results_and_gradients(run, call, upstream, ["x"])
    is_spoiled = torch.arange(len(call["x"]), device=device) % 3 == 0
    for tensor in (call["x"], *upstream):
        tensor[is_spoiled] = torch.nan
    spoiled = results_and_gradients(run, call, upstream, ["x"])
    for before, after in zip(clean, spoiled, strict=True):
        assert torch.equal(before[~is_spoiled], after[~is_spoiled])
