"""torch.compile, torch.export and fake tensors."""

import pytest
import torch

import freenorm
from freenorm._calls.dropout import Dropout, draw_seed
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator
from support.attention import AFFINE
from support.baselines import assert_accurate, exact, unfused
from support.calls import (
    EVERYTHING,
    VECTORS,
    folded,
    make_call,
    make_pre_norm_call,
    map_tensors,
    run,
)
from support.gradients import (
    OperatorCalls,
    check_gradients,
    correlated_upstream,
    gradients,
)
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call, make_heads_call
from support.operations import FUNCTIONS, OPERATIONS, SHORT_KEYS
from support.paths import pretend_hopper


@pytest.fixture(
    params=["cpu", "cpu_operators", pytest.param("cuda", marks=pytest.mark.gpu)], name="device"
)
def _route(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu_operators":
        pretend_hopper(monkeypatch)
    return request.param.removesuffix("_operators")


def block(x, weight, bias, norm_weight, norm_bias, norm):
    y, h = freenorm.linear_norm(
        x.transpose(0, 1),
        weight,
        bias,
        norm=norm,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        return_sum=True,
    )
    square = torch.cat([weight] * 4, dim=1)
    q, k = freenorm.norm_linear(
        h, [square, -square], [None, bias], norm=norm, norm_weight=norm_weight, activation="silu"
    )
    z, stream = freenorm.linear_norm_linear(
        q,
        square,
        square.T,
        bias,
        bias,
        norm=norm,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        residual=h,
        return_sum=True,
        activation="gelu",
    )
    return freenorm.rms_norm(y, norm_weight, residual=h), freenorm.layer_norm(h), z, stream, k


def results_and_gradients(function, call):
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), call)
    results = function(**leaves)
    upstream = [torch.linspace(-1, 2, 256).to(result).expand_as(result) for result in results]
    tensors = [leaves[name] for name in ("x", "weight", *VECTORS)]
    return *results, *torch.autograd.grad(results, tensors, upstream)


def assert_alike(compiled, eager):
    for got, expected in zip(compiled, eager, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert (got - expected).float().norm() <= 0.02 * expected.float().norm()


def test_one_graph_with_dynamic_rows(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for m in (128, 257, 1, 0):
        call = make_call(device, 2 * m, 64, norm="layer", options=VECTORS)
        call["x"] = call["x"].view(m, 2, 64)
        with torch._dynamo.config.patch(error_on_recompile=m == 257):
            got = results_and_gradients(compiled, call)
        expected = results_and_gradients(block, call)
        assert_alike(got, expected)
        if m > 1:
            assert [t.stride() for t in got[:5]] == [t.stride() for t in expected[:5]]


def test_autocast_traces(device):
    call = make_call(device, 6, 64, norm="rms", dtype=torch.float32, options=VECTORS)
    call["x"] = call["x"].view(3, 2, 64)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.float16):
        assert_alike(results_and_gradients(compiled, call), results_and_gradients(block, call))


@pytest.mark.parametrize("device", ["cpu_operators"], indirect=True)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_gradients_match_fp64(device, name):
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (128, 257, 1, 0):
        call = OPERATIONS[name].make(
            device, m, 64, 72, norm="layer", options=EVERYTHING, activation="gelu"
        )
        with torch._dynamo.config.patch(error_on_recompile=m == 257):
            check_gradients(compiled, call)


def test_linear_norm_backward_traces(device):
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for m in (128, 257, 1, 0):
        call = make_backward_call(device, m, 64, 72, norm="layer", options=BACKWARD_OPTIONS)
        with torch._dynamo.config.patch(error_on_recompile=m == 257):
            assert_accurate(compiled(call), exact(call), unfused(call))


def test_folded_weights_trace(device):
    call = folded(make_pre_norm_call(device, n=(64, 32), norm="layer", options=VECTORS))
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_alike(compiled(call), run(call))


EXPORTED = {name: {"options": EVERYTHING, "activation": "gelu"} for name in FUNCTIONS} | {
    "flash_norm_attention": {"keys": 20, "affine": AFFINE}
}


@pytest.mark.parametrize("name", EXPORTED)
def test_a_program_exported_without_gradients_runs_and_trains(device, name):
    call = OPERATIONS[name].make(device, norm="layer", **EXPORTED[name])
    names = [each for each in call if isinstance(call[each], torch.Tensor)]

    class Layer(torch.nn.Module):
        def forward(self, tensors):
            return run(call | dict(zip(names, tensors, strict=True)))

    with torch.no_grad():
        program = torch.export.export(Layer(), ([call[each] for each in names],)).module()

    def exported(c):
        return program([c[each] for each in names])

    assert_alike(exported(call), run(call))
    OPERATIONS[name].check_traced(exported, call)


OPERATORS = [name for name, each in vars(operators).items() if isinstance(each, NativeOperator)]


def arguments_in_training(device):
    """For each operator, arguments that it gets in a training step."""
    settings = {"options": EVERYTHING, "fp32": ["residual"], "activation": "gelu"}
    with OperatorCalls() as calls:
        call = make_heads_call(device, (3, 16), 32, 16, counts=(2, 1, 1))
        gradients(run, call, correlated_upstream(call))
        for name in reversed(FUNCTIONS):  # The norm comes last, as others call it too.
            n = (16, 8) if name == "norm_linear" else 16
            call = OPERATIONS[name].make(device, 48, 32, n, norm="layer", **settings)
            gradients(run, call, correlated_upstream(call))
        x = call["x"].detach().requires_grad_()
        freenorm.linear(x, x.detach(), dropout=0.5, branch_scale=x.new_ones(48, 1)).sum().backward()
        operators.dropout_factors(x.detach(), Dropout(0.5, draw_seed(x.device)))
    return calls.arguments


@pytest.mark.parametrize(
    "device", ["cpu_operators", pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True
)
@pytest.mark.parametrize("name", OPERATORS)
def test_each_operator_passes_opcheck(device, name):
    arguments = map_tensors(
        lambda tensor: tensor.detach().requires_grad_(
            name in FUNCTIONS and tensor.is_floating_point()
        ),
        arguments_in_training(device)[name],
    )
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    if device == "cpu":  # This one is slow, and traces the same code on any device.
        checks.append("test_aot_dispatch_dynamic")
    operator = getattr(torch.ops.freenorm, f"_{name}").default
    outcomes = torch.library.opcheck(operator, arguments, test_utils=checks)
    assert outcomes == dict.fromkeys(checks, "SUCCESS")


@pytest.mark.parametrize("name", [*FUNCTIONS, *SHORT_KEYS])
def test_meta_tensors_give_the_shapes_and_dtypes_of_the_baseline(name):
    settings = {
        "m": 5,
        "k": 16,
        "n": 24,
        "norm": "rms",
        "options": EVERYTHING,
        "fp32": ["residual"],
    }
    if name in SHORT_KEYS:
        settings = {"lengths": (3, 4), "keys": (5, 6), "affine": AFFINE, "causal": True}
    operation = OPERATIONS[name]
    found = run(operation.make("meta", **settings))
    expected = operation.unfused(operation.make("cpu", **settings))
    assert [(t.shape, t.dtype) for t in found] == [(t.shape, t.dtype) for t in expected]
