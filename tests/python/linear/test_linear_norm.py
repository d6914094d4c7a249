"""What only linear_norm takes, and random calls of it on every path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, make_call
from support.paths import CPU, PLANNED, UNFUSED, Path, on_hopper

OPTIONS = [*EVERYTHING, "zero_centered", "transposed"]


@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_post_residual_may_be_fp32(path, norm):
    path.check(make_call(path.device, norm=norm, options=EVERYTHING, fp32=MATRICES))


@pytest.mark.parametrize("leading", [(), (1,), (3, 5), (2, 1, 3, 4)], ids=str)
def test_any_leading_dimensions_give_contiguous_results(path, norm, leading):
    call = make_call(path.device, torch.Size(leading).numel(), norm=norm, options=EVERYTHING)
    for name in ("x", *MATRICES):
        call[name] = call[name].view(*leading, -1)
    assert all(result.is_contiguous() for result in path.check(call))


@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_only_x_and_the_weight(path, norm, autocast_dtype):
    options = (*VECTORS, "residual", "return_sum")
    call = make_call(path.device, norm=norm, dtype=torch.float32, options=options)
    with torch.autocast(path.device, autocast_dtype):
        results = path.run(call)
    rounded = call | {name: call[name].to(autocast_dtype) for name in ("x", "weight")}
    assert [result.dtype for result in results] == [autocast_dtype, torch.float32]
    assert_accurate(results, exact(rounded), unfused(rounded))


@pytest.mark.parametrize("path", [CPU, UNFUSED, on_hopper(Path("fused"), "fused")])
@settings(max_examples=40)
@given(
    m=st.integers(1, 700),
    k=st.integers(1, 100).map(lambda eighths: 8 * eighths),
    n=st.integers(1, 300).map(lambda eighths: 8 * eighths),
    kind=st.sampled_from(["rms", "layer"]),
    element=st.sampled_from([torch.bfloat16, torch.float16]),
    options=st.lists(st.sampled_from(OPTIONS), unique=True),
    fp32=st.sets(st.sampled_from([*VECTORS, "residual"])),
)
def test_random_calls_match_fp64(path, m, k, n, kind, element, options, fp32):
    torch.manual_seed(m)
    path.check(
        make_call(path.device, m, k, n, norm=kind, dtype=element, options=options, fp32=fp32)
    )
