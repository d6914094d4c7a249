"""Strides, alignment and sheer size."""

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, make_call, make_pre_norm_call, run
from support.gradients import check_gradients, tensors_of
from support.layouts import LAYOUTS
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.operations import OPERATIONS
from support.paths import CPU, PLANNED, PRE_NORM_PATHS, UNFUSED, Path, on_hopper

TENSORS = ["x", "weight", *VECTORS, *MATRICES]
GPU_PATHS = [UNFUSED, on_hopper(Path("fused"), "fused")]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", TENSORS)
def test_each_tensor_in_each_layout(path, name, layout):
    call = make_call(path.device, 70, 72, 264, norm="layer", options=EVERYTHING)
    path.check(call | {name: LAYOUTS[layout](call[name])})


@pytest.mark.parametrize("path", PRE_NORM_PATHS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", ["x", "weight", *VECTORS])
def test_each_tensor_of_norm_linear_in_each_layout(path, name, layout):
    call = make_pre_norm_call(path.device, 56, 72, 264, norm="layer", options=VECTORS)
    path.check(call | {name: LAYOUTS[layout](call[name])})


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    "name", ["grad_output", "weight", "normalized", "rstd", "norm_weight", "grad_sum"]
)
def test_each_tensor_of_linear_norm_backward_in_each_layout(path, name, layout):
    call = make_backward_call(path.device, 70, 72, 264, norm="layer", options=BACKWARD_OPTIONS)
    path.check(call | {name: LAYOUTS[layout](call[name])})


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("path", [CPU, PLANNED, UNFUSED])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", ["norm_mlp", "mlp_norm"])
def test_each_tensor_of_an_mlp_in_each_layout(path, function, layout):
    settings = {"norm": "layer", "options": EVERYTHING, "activation": "silu", "gated": True}
    call = OPERATIONS[function].make(path.device, 280, 72, 136, **settings)
    for name in tensors_of(call):
        changed = call | {name: LAYOUTS[layout](call[name])}
        path.check(changed)
        with path.forced(), path.forced(backward=True):
            check_gradients(run, changed)


@pytest.mark.parametrize("path", PRE_NORM_PATHS)
def test_norm_linear_takes_any_leading_strides(path, norm):
    call = make_pre_norm_call(path.device, 60, norm=norm, options=VECTORS)
    x = call["x"]
    for view in (x[0], x.as_strided((1, 256), (1, 1)), x.view(6, 10, 256).transpose(0, 1)):
        assert path.check(call | {"x": view})[0].is_contiguous()


@pytest.mark.parametrize("path", [UNFUSED, PRE_NORM_PATHS[2], on_hopper(Path("lazy"), "lazy")])
def test_norm_linear_on_more_than_2_to_the_31_elements(path):
    call = make_pre_norm_call("cuda", 0, 64, 64, norm="layer", activation="silu")
    x = call["x"].new_empty(2**25 + 128, 64).normal_()
    (result,) = path.run(call | {"x": x})
    for rows in (slice(256), slice(-256, None)):
        part = call | {"x": x[rows]}
        assert_accurate([result[rows]], exact(part), unfused(part))


@pytest.mark.parametrize("path", PRE_NORM_PATHS[1:])
def test_norm_linear_on_rows_that_are_far_apart(path):
    call = make_pre_norm_call("cuda", 3, 256, 1104, norm="layer")
    buffer = call["x"].new_empty(2**31 + 2**28)
    far = {
        "x": buffer.as_strided((3, 256), (2**30, 1)).copy_(call["x"]),
        "weight": buffer.as_strided((1104, 256), (2**21, 1), 256).copy_(call["weight"]),
    }
    assert_accurate(path.run(call | far), exact(call), unfused(call))


def test_strides_of_size_one_dimensions_do_not_matter(path, norm):
    call = make_call(path.device, 1, norm=norm, options=EVERYTHING)
    path.check(call | {name: call[name].as_strided((1, 256), (1, 1)) for name in ("x", *MATRICES)})


def test_permuted_leading_dimensions(path, norm):
    call = make_call(path.device, 60, norm=norm, options=EVERYTHING)
    permuted = {name: call[name].view(6, 10, 256).transpose(0, 1) for name in ("x", *MATRICES)}
    assert all(result.is_contiguous() for result in path.check(call | permuted))


@pytest.mark.parametrize("path", GPU_PATHS)
def test_more_than_2_to_the_31_elements(path):
    call = make_call("cuda", 0, 64, 64, norm="layer")
    x = call["x"].new_empty(2**25 + 128, 64).normal_()
    results = path.run(call | {"x": x, "residual": x, "return_sum": True})
    for rows in (slice(256), slice(-256, None)):
        part = call | {"x": x[rows], "residual": x[rows], "return_sum": True}
        assert_accurate([result[rows] for result in results], exact(part), unfused(part))


@pytest.mark.parametrize("path", GPU_PATHS)
@pytest.mark.parametrize(
    ("rows", "stride"), [(3, 2**30), (1100, 2**21)], ids=["copied", "in_place"]
)
def test_rows_that_are_far_apart(path, rows, stride):
    call = make_call("cuda", rows, norm="layer", options=["residual"])
    buffer = call["x"].new_empty((rows - 1) * stride + 256)
    far = buffer.as_strided((rows, 256), (stride, 1)).copy_(call["x"])
    call["residual"] = call["x"]
    results = path.run(call | {"x": far, "residual": far})
    assert_accurate(results, exact(call), unfused(call))


@pytest.mark.gpu
def test_too_many_rows_are_refused_before_anything_is_allocated():
    call = make_call("cuda", 1, norm="rms")
    call["x"] = call["x"].expand(2**31, 256)
    with pytest.raises(ValueError, match=r"x has shape .* expected extents"):
        freenorm.linear_norm(**call)
    with pytest.raises(ValueError, match=r"x has shape .* expected extents"):
        freenorm.rms_norm(call["x"])


@pytest.mark.gpu
@pytest.mark.parametrize("function", [freenorm.linear_norm, freenorm.norm_linear])
def test_too_many_outputs_are_refused_before_anything_is_allocated(function):
    x = torch.ones(1, 256, dtype=torch.bfloat16, device="cuda")
    with pytest.raises(ValueError, match=r"weight has shape .* expected extents"):
        function(x, x.expand(2**31, 256), norm="rms")


@pytest.mark.gpu
def test_running_out_of_memory_raises_pytorchs_error():
    call = make_call("cuda", 1, norm="rms")
    with pytest.raises(torch.OutOfMemoryError):
        freenorm.linear_norm(**call | {"x": call["x"].expand(2**31 - 2**20, 256)})
