"""The split form of linear_norm_linear, in which the second GEMM normalizes the stored sum."""

import re
from contextlib import contextmanager, nullcontext
from dataclasses import replace

import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func

from freenorm import _plan
from freenorm._ops import operators
from support.backend import Block, check, pretend_planner, replace_inductor, residual_block, rows
from support.calls import VECTORS, alt, explain, map_tensors, run, without
from support.gradients import OperatorCalls, check_gradients
from support.operations import OPERATIONS
from support.paths import PRE_NORM_PATHS, CPUOperators, kernels_run, poison_free_memory

pytest_plugins = ["support.compile_fixtures"]

SEAM = OPERATIONS["linear_norm_linear"]
STREAM = ("residual", "return_sum")
SPLIT, WHOLE = ["norm_linear", "norm_linear"], ["linear_norm", "norm_linear"]
ON_A_GPU = [
    pytest.param(replace(*each.values, split=True), id=each.id, marks=each.marks)
    for each in PRE_NORM_PATHS[1:]
    if each.id != "ping_pong"  # The first GEMM would be asked for that tile, which it lacks.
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


MANY = 100


@pytest.fixture
def questions(monkeypatch, fresh_dynamo):
    """From `MANY` rows on, the planner expects the split form to win. Lists what it is asked."""
    asked = []

    def times(operator, x):
        asked.append(operator)
        return x.shape[:-1].numel() + 0.5 if operator == "linear_norm" else float(MANY)

    with pretend_planner(monkeypatch, times=times):
        yield asked


@pytest.mark.parametrize(("m", "form"), [(MANY - 1, WHOLE), (MANY, SPLIT)])
def test_the_estimates_decide_once_for_each_size(questions, m, form):
    call = make("cpu", m, options=SEAM.options)
    assert operators_of(run, call) == operators_of(run, call) == form
    assert questions == WHOLE + SPLIT
    plan = explain(call)
    assert plan.kernel == "; then ".join(form)
    assert ("the split form" in plan.reason) == (form == SPLIT)
    assert plan.microseconds == min(m + 0.5, MANY) + MANY


def test_the_planner_is_asked_about_the_call_itself(questions, monkeypatch):
    def outline(link):
        return map_tensors(lambda tensor: (tensor.shape, tensor.dtype), link)

    seen, plan = [], operators.norm_linear.plan
    monkeypatch.setattr(
        operators.norm_linear, "plan", lambda *it: seen.append(outline(it[:2])) or plan(*it)
    )
    settings = {"options": VECTORS, "fp32": ["norm_bias"], "activation": "silu", "eps": 0.0}
    explain(make("cpu", MANY, **settings))
    assert seen[1:3] == seen[3:]


@pytest.mark.parametrize("change", NOT_ALLOWED.values(), ids=NOT_ALLOWED)
def test_the_planner_is_not_asked_where_it_is_not_allowed(questions, change):
    call = change(make("cpu", MANY, options=VECTORS))
    assert operators_of(run, call) == WHOLE
    assert not questions
    assert explain(call).kernel == "; then ".join(WHOLE)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_trainable_parameters_allow_it_only_without_gradients(questions, mode):
    call = map_tensors(torch.Tensor.requires_grad_, make("cpu", MANY, options=VECTORS))
    with mode():
        assert operators_of(run, call) == SPLIT
    check_gradients(run, call)


@pytest.mark.parametrize(("stream", "form"), [(torch.bfloat16, SPLIT), (torch.float16, WHOLE)])
def test_under_autocast_the_stream_must_have_the_regions_dtype(questions, stream, form):
    call = make("cpu", MANY, dtype=torch.float32, options=VECTORS)
    with torch.autocast("cpu", torch.bfloat16):
        assert operators_of(run, call | {"residual": call["residual"].to(stream)}) == form


def test_any_other_request_forbids_it(questions):
    with _plan.forced("fastest"):
        assert operators_of(run, make("cpu", MANY)) == WHOLE


def test_it_is_not_taken_if_its_norm_would_not_be_fused(monkeypatch):
    def is_post_norm(operator, x):
        return operator == "linear_norm"

    with pretend_planner(monkeypatch, is_post_norm, lambda *it: 1.0 + is_post_norm(*it)):
        assert operators_of(run, make("cpu")) == WHOLE


def traced_operators(graphs):
    """A backend that adds the names of our operators in each graph to `graphs`."""

    def record(module, _inputs):
        graphs.append(re.findall(r"torch\.ops\.freenorm\._(\w+)", module.code))
        return make_boxed_func(module.forward)

    return aot_autograd(fw_compiler=record)


@pytest.mark.parametrize(("first", "form"), [(MANY - 9, WHOLE), (MANY + 9, SPLIT)])
def test_one_compiled_graph_keeps_its_form_at_every_size(questions, first, form):
    graphs = []
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend=traced_operators(graphs))
    for m in (first, 3, 700):
        call = make("cpu", m, options=VECTORS)
        SEAM.assert_results_match(compiled(call), call)
    assert graphs == [form]


def test_compiled_code_follows_a_request(questions):
    graphs, call = [], make("cpu", 3)
    compiled = torch.compile(run, fullgraph=True, backend=traced_operators(graphs))
    compiled(call)
    with _plan.forced("fastest", split=True):
        compiled(call)
    assert graphs == [WHOLE, SPLIT]


def test_rows_that_depend_on_the_data_keep_the_usual_form(questions):
    def on_some_rows(call):
        (chosen,) = (call["x"][:, 0] > -2).nonzero(as_tuple=True)
        return run(call | {name: call[name][chosen] for name in ("x", "residual")})

    graphs = []
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled = torch.compile(on_some_rows, fullgraph=True, backend=traced_operators(graphs))
        compiled(make("cpu", 2 * MANY))
    assert graphs == [WHOLE]


@pytest.mark.parametrize(("context", "form"), [(torch.no_grad, SPLIT), (nullcontext, WHOLE)])
def test_the_compile_backend_plans_the_form_that_will_run(questions, monkeypatch, context, form):
    graphs = []
    replace_inductor(monkeypatch, traced_operators(graphs))
    report = check(Block(residual_block), rows(MANY), context=context)
    assert graphs[0] == form
    assert ("the split form" in report.fused[0].reason) == (form == SPLIT)


@pytest.mark.hopper
@pytest.mark.parametrize("compiles", [False, True], ids=["eager", "compiled"])
@pytest.mark.parametrize(("m", "width"), [(32768, 768), (16, 4096)])
def test_the_planner_splits_a_transformers_seam(m, width, compiles, fresh_dynamo):
    call = make("cuda", m, width, width, width, norm="rms", options=["norm_weight"])
    assert "the split form" in explain(call).reason
    function = torch.compile(run, fullgraph=True, dynamic=True) if compiles else run
    function(call)
    names = kernels_run(lambda: function(call))
    assert LAST_KERNELS["lazy" if m > 64 else "decode"] in names[-1]
    assert not any("PostNorm" in name or "streaming_norm" in name for name in names)
    poison_free_memory()
    SEAM.assert_results_match(function(call), call)
