"""Strides, alignment and sheer size."""

import pytest
import torch

import freenorm
from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, MATRICES, VECTORS, make_call, make_pre_norm_call, run
from support.cases import NORMS, each_case, each_of, grid, on
from support.gradients import check_gradients, tensors_of
from support.layouts import LAYOUTS
from support.linear_calls import BACKWARD_OPTIONS
from support.operations import MLPS, OPERATIONS
from support.paths import CPU, FUSED, PLANNED, PRE_NORM_PATHS, UNFUSED, Path, on_hopper

BACKWARD = "linear_norm_backward"
ROWS = ("x", *MATRICES, "grad_output", "normalized", "rstd", "grad_sum")
GPU_PATHS = [UNFUSED, FUSED]


@pytest.mark.parametrize("layout", LAYOUTS)
@each_of(
    grid(on("linear_norm", m=70, options=EVERYTHING), name=["x", "weight", *VECTORS, *MATRICES]),
    grid(on("norm_linear", m=56, options=VECTORS), name=["x", "weight", *VECTORS]),
    grid(on("linear", m=56, options=EVERYTHING), name=["x", "weight", "bias", "residual"]),
    grid(
        on(BACKWARD, m=70, options=BACKWARD_OPTIONS),
        name=["grad_output", "weight", "normalized", "rstd", "norm_weight", "grad_sum"],
    ),
)
def test_each_tensor_in_each_layout(case, name, layout):
    call = case.make(k=72, n=264, norm="layer")
    case.check(call | {name: LAYOUTS[layout](call[name])})


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("path", [CPU, PLANNED, UNFUSED])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("function", MLPS)
def test_each_tensor_of_an_mlp_in_each_layout(path, function, layout):
    # Behind a sandwich's LayerNorm, an expanded down weight would leave gradients of exactly zero.
    norm = "rms" if function == "sandwich_mlp" else "layer"
    settings = {"norm": norm, "options": EVERYTHING, "activation": "silu", "gated": True}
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


@each_of(
    grid(on("linear_norm", options=EVERYTHING), norm=NORMS),
    grid(on(BACKWARD, options=OPERATIONS[BACKWARD].options), norm=["layer"]),
)
def test_permuted_leading_dimensions(case, norm):
    call = case.make(m=60, k=256, n=256, norm=norm)
    permuted = {name: call[name].view(6, 10, -1).transpose(0, 1) for name in ROWS if name in call}
    assert all(result.is_contiguous() for result in case.check(call | permuted))


@each_case(
    on("linear_norm", GPU_PATHS, options=["residual", "return_sum"]),
    on("norm_linear", [*PRE_NORM_PATHS[1:3], on_hopper(Path("lazy"), "lazy")], activation="silu"),
    on(BACKWARD, GPU_PATHS, options=["grad_sum"]),
)
def test_one_pass_over_more_than_2_to_the_31_elements(case):
    call = case.make(m=0, k=64, n=64, norm="layer")
    names = [name for name in ROWS if name in call]
    rows = call["weight"].new_empty(2**25 + 128, 64).normal_()
    call |= dict.fromkeys(names, rows)
    if "rstd" in call:
        call["rstd"] = 0.5 + torch.rand(len(rows), device=rows.device)
    results = case.path.run(call)
    for end in (slice(256), slice(-256, None)):
        part = call | {name: call[name][end] for name in names}
        case.operation.assert_results_match([result[end] for result in results], part)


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
