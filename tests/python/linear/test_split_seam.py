"""The split form of linear_norm_linear, in which the second GEMM normalizes the stored sum."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from freenorm import _plan
from support.calls import VECTORS, alt, explain, run, without
from support.gradients import OperatorCalls
from support.operations import OPERATIONS
from support.paths import PRE_NORM_PATHS, CPUOperators, kernels_run

SEAM = OPERATIONS["linear_norm_linear"]
STREAM = ("residual", "return_sum")
SPLIT, WHOLE = ["norm_linear", "norm_linear"], ["linear_norm", "norm_linear"]
ON_A_GPU = [
    pytest.param(replace(*each.values, split=True), id=each.id, marks=each.marks)
    for each in PRE_NORM_PATHS[1:]
]


class SplitOnTheCPU(CPUOperators):
    @contextmanager
    def forced(self, backward=False):
        with super().forced(), _plan.forced("fastest", split=True):
            yield


@pytest.fixture(params=[pytest.param(SplitOnTheCPU("cpu"), id="cpu"), *ON_A_GPU])
def path(request):
    return request.param


def make(device, m=61, k=136, n=392, p=200, *, norm="layer", options=(), **settings):
    return SEAM.make(device, m, k, n, p=p, norm=norm, options=(*STREAM, *options), **settings)


def operators_of(function, call):
    with OperatorCalls() as calls:
        function(call)
    return [name for name in calls.order if name in calls.arguments]


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"options": SEAM.options, "activation": "gelu"},
        {"options": VECTORS, "fp32": VECTORS, "eps": 0.5},
    ],
    ids=["plain", "everything", "fp32_vectors"],
)
def test_it_matches_fp64(path, norm, dtype, settings):
    call = make(
        path.device, 61 if path.name == "decode" else 635, norm=norm, dtype=dtype, **settings
    )
    path.check(call)
    with path.forced():
        assert operators_of(run, call) == SPLIT


@pytest.mark.parametrize(("mean", "deviation"), [(30, 1), (1000, 8), (-20000, 200)])
def test_a_layer_norm_of_a_stream_with_a_large_mean(path, dtype, mean, deviation):
    call = make(path.device, n=1024, dtype=dtype, options=VECTORS)
    path.check(call | {"residual": mean + deviation * call["residual"]})


def test_the_squares_of_an_fp16_stream_may_exceed_fp16(path, norm):
    call = make(path.device, norm=norm, dtype=torch.float16, options=VECTORS)
    call["residual"] = (10000 * call["residual"].float()).clamp(-60000, 60000).half()
    call["residual"][0] = 60000 * alt(392)
    path.check(call)


def test_a_nan_stays_in_its_row(path):
    call = make(path.device, options=VECTORS)
    call["x"][7, 5] = call["residual"][31, 9] = torch.nan
    for result in path.run(call):
        assert (~result.isfinite()).any(dim=1).nonzero().flatten().tolist() == [7, 31]


# For each path's name, a part of the name of the kernel that runs last.
LAST_KERNELS = {"lazy": "PreNorm", "decode": "decode_kernel", "unfused": "PreNorm"}


@pytest.mark.parametrize("path", ON_A_GPU[1:])
def test_the_requested_kernels_run(path):
    call = make("cuda", options=VECTORS)
    with path.forced():
        names = [name for name in kernels_run(lambda: run(call)) if "freenorm" in name]
        assert "the split form" in explain(call).reason
    assert LAST_KERNELS[path.name] in names[-1]
    assert not any("PostNorm" in name for name in names)
    assert path.name != "unfused" or "Residual" in names[0]


NOT_ALLOWED = {
    "no_residual": lambda call: without(call, "residual"),
    "no_sum": lambda call: without(call, "return_sum"),
    "fp32_stream": lambda call: call | {"residual": call["residual"].float()},
    "trained_input": lambda call: call | {"x": call["x"].requires_grad_()},
    "trained_gain": lambda call: call | {"norm_weight": call["norm_weight"].requires_grad_()},
}


@pytest.mark.usefixtures("through_the_operators")
@pytest.mark.parametrize("change", NOT_ALLOWED.values(), ids=NOT_ALLOWED)
def test_a_request_for_it_fails_where_it_is_not_allowed(change):
    call = change(make("cpu", options=VECTORS))
    for function in (run, explain):
        with _plan.forced("fastest", split=True), pytest.raises(RuntimeError, match="split form"):
            function(call)
