"""The backend's registration, its report, its questions to the planner, and Inductor after it."""

import re
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import freenorm
from freenorm._ops import operators as _operators
from support.backend import (
    SCALAR_CODE,
    WIDTH,
    Block,
    check,
    conv1d,
    functions,
    pretend_planner,
    replace_inductor,
    rows,
    two_mlps,
)
from support.runtime import assert_passes_in_a_fresh_process

pytest_plugins = ["support.compile_fixtures"]
pytestmark = pytest.mark.usefixtures("fresh_dynamo")


def test_importing_the_package_loads_no_dynamo_and_hooks_no_import():
    assert_passes_in_a_fresh_process(
        "import sys, torch, freenorm\n"
        "assert 'torch._dynamo' not in sys.modules and 'sympy' not in sys.modules\n"
        "assert not any('freenorm' in type(each).__module__ for each in sys.meta_path)\n"
        "torch.compile(torch.neg, backend='freenorm')"
    )


def test_a_checkout_has_the_packages_entry_point_which_needs_no_import():
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    (target,) = re.findall(r'torch_dynamo_backends\]\nfreenorm = "(.*)"', project)
    assert distribution("freenorm-checkout").entry_points["freenorm"].value == target
    assert_passes_in_a_fresh_process("import torch; torch.compile(torch.neg, backend='freenorm')")


def both_sides(m, x):
    return m.b(m.norm(m.a(x)))


def test_without_kernels_nothing_is_fused_and_the_report_says_why(monkeypatch):
    replace_inductor(monkeypatch, "eager")
    report = check(Block(lambda m, x: m.rms(m.b(m.norm(x)).cos())), rows())
    assert str(report).splitlines() == [
        "fused 0 of 2 norms",
        "  norm: left: as norm_linear, the tensors are not on an NVIDIA GPU",
        "  rms: left: no linear layer makes its input, and its result does not go only to linear"
        " layers",
    ]


def test_a_report_holds_only_what_was_compiled_inside_its_block(graphs):
    with freenorm.record_fusions() as outer:
        inner = check(Block(both_sides), rows())
    check(Block(lambda m, x: m.rms(x)), rows())
    assert (
        str(outer) == str(inner) == "fused 1 of 1 norms\n  norm: linear_norm_linear: it is faster"
    )


@pytest.mark.parametrize(
    ("accepted", "function"),
    [("linear_norm", "linear_norm_linear"), ("norm_linear", "norm_linear"), (None, None)],
)
def test_only_what_the_planner_accepts_is_fused(accepted, function, monkeypatch):
    def accepts(operator, x):
        assert x.shape == (3, 5, WIDTH)
        assert x.untyped_storage().nbytes() == x.element_size()
        return operator == accepted

    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch, accepts):
        report = check(Block(both_sides), rows(3, 5), dynamic=True)
    assert functions(report) == [function]
    assert all("it is slower" in decision.reason for decision in report.left)


@pytest.mark.parametrize(
    ("wiring", "function"),
    [
        (lambda m, x: torch.relu(m.a(m.norm(x))), "norm_linear"),
        (lambda m, x: m.b(torch.relu(m.a(m.norm(x)))), "norm_mlp"),
        (lambda m, x: m.a(m.norm(x)), None),
        (lambda m, x: m.norm(m.b(torch.relu(m.a(x)))), None),
    ],
)
def test_our_gemm_after_a_norm_is_taken_only_for_its_activation(wiring, function, monkeypatch):
    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch, lambda *_: False, is_ours=True):
        assert functions(check(Block(wiring), rows(3, 5))) == [function]


@pytest.mark.parametrize(
    ("linear", "is_column_major"),
    [
        (lambda layer, x: layer(x), False),
        (conv1d, True),
        (lambda layer, x: x @ layer.weight.T.contiguous(), True),
        (lambda layer, x: F.linear(x, layer.weight.transpose(0, 1)), True),
        (lambda layer, x: x @ layer.weight.transpose(0, 1), False),
    ],
)
def test_the_planner_is_told_the_layout_of_a_weight(linear, is_column_major, graphs, monkeypatch):
    seen, plan = [], _operators.linear_norm.plan
    monkeypatch.setattr(
        _operators.linear_norm,
        "plan",
        lambda *call: seen.append(call[1].linears.weights[0].stride()) or plan(*call),
    )
    check(Block(lambda m, x: m.norm(linear(m.a, x))), rows())
    assert seen == [(1, WIDTH) if is_column_major else (0, 0)]


def test_modes_and_options_reach_inductor(monkeypatch):
    seen = []
    monkeypatch.setattr(
        torch._TorchCompileInductorWrapper,
        "__call__",
        lambda self, module, inputs: seen.append(self.config) or module,
    )
    for settings in ({"mode": "reduce-overhead"}, {"options": {"max-autotune": True}}):
        check(Block(both_sides), rows(), **settings)
    assert seen[0]["triton.cudagraphs"]
    assert seen[1]["max_autotune"]
    with pytest.raises(RuntimeError, match="no_such_option"):
        check(Block(both_sides), rows(), options={"no_such_option": 1})


def test_inductor_compiles_the_rewritten_graph(planner):
    model = Block(two_mlps)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        report = check(model, rows(), dynamic=True, options=SCALAR_CODE)
    assert functions(report) == ["linear_norm", "mlp_norm", "norm_mlp"]
    ran = {event.name for event in profile.events()}
    operators = ("linear_norm", "norm_linear", "linear_activation_backward", "linear_norm_backward")
    assert {f"freenorm::_{name}" for name in operators} <= ran


def test_inductor_knows_every_operator_before_it_meets_one():
    """In PyTorch 2.11, it would otherwise never finish the backward pass of a deep model."""
    assert_passes_in_a_fresh_process("""
import torch, freenorm
from freenorm._ops.compiler import NAMES
from support.paths import as_hopper

x = torch.randn(4, 8, requires_grad=True)
options = {"implicit_fallbacks": False, "fx_graph_cache": False}
with as_hopper():
    torch.compile(freenorm.layer_norm, options=options)(x).backward(torch.ones(4, 8))
assert "freenorm::_attention_backward" in NAMES
assert set(NAMES) <= set(torch._inductor.lowering.FALLBACK_ALLOW_LIST)
""")
