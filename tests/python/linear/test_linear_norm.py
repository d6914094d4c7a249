"""The options and shapes of linear_norm, on every path."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import freenorm
from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, make_call, map_tensors
from support.paths import CPU, PLANNED, UNFUSED, Path, on_hopper

OPTIONS = [*EVERYTHING, "zero_centered", "transposed"]


@pytest.mark.parametrize("options", [(), *[(name,) for name in OPTIONS], OPTIONS], ids="+".join)
def test_each_option_matches_fp64(path, norm, dtype, options):
    path.check(make_call(path.device, 200, 136, 392, norm=norm, dtype=dtype, options=options))


@pytest.mark.parametrize("name", [*VECTORS, "residual"])
def test_parameters_and_residual_may_be_fp32(path, norm, dtype, name):
    path.check(make_call(path.device, norm=norm, dtype=dtype, options=EVERYTHING, fp32=[name]))


@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_post_residual_may_be_fp32(path, norm):
    path.check(make_call(path.device, norm=norm, options=EVERYTHING, fp32=MATRICES))


@pytest.mark.parametrize("eps", [0, 1e-12, 0.5])
def test_eps_is_used(path, norm, eps):
    path.check(make_call(path.device, norm=norm) | {"eps": eps})


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_wide_dtypes_run_as_pytorch_operators(device, norm, dtype):
    call = make_call(device, norm=norm, dtype=dtype, options=OPTIONS)
    assert freenorm.explain(freenorm.linear_norm, **call).kernel == "PyTorch operators"
    torch.testing.assert_close(freenorm.linear_norm(**call), unfused(call))


@pytest.mark.parametrize("leading", [(), (1,), (3, 5), (2, 1, 3, 4)], ids=str)
def test_any_leading_dimensions(path, norm, leading):
    call = make_call(path.device, torch.Size(leading).numel(), norm=norm, options=EVERYTHING)
    for name in ("x", *MATRICES):
        call[name] = call[name].view(*leading, -1)
    assert all(result.is_contiguous() for result in path.check(call))


@pytest.mark.parametrize("path", [CPU, PLANNED])
@pytest.mark.parametrize("width", [1, 7, 72, 257, 1000, 2056, 3584, 4104])
@pytest.mark.parametrize("options", [(), OPTIONS], ids=["plain", "everything"])
def test_odd_widths(path, norm, width, options):
    path.check(make_call(path.device, 33, width, 256, norm=norm, options=options))
    path.check(make_call(path.device, 33, 256, width, norm=norm, options=options))


@pytest.mark.parametrize("path", [CPU, PLANNED])
@pytest.mark.parametrize("shape", [(0, 256, 256), (5, 0, 256), (5, 256, 0)], ids=str)
def test_empty_dimensions(path, norm, shape):
    path.check(make_call(path.device, *shape, norm=norm, options=EVERYTHING))


def test_inputs_are_not_modified(path, norm):
    call = make_call(path.device, norm=norm, options=EVERYTHING)
    before = map_tensors(torch.clone, call)
    path.run(call)
    del call["norm"], before["norm"]
    torch.testing.assert_close(call, before, rtol=0, atol=0)


@pytest.mark.parametrize("autocast_dtype", [torch.bfloat16, torch.float16])
def test_autocast_rounds_only_the_matmul_operands(path, norm, autocast_dtype):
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
