"""What the backend cannot follow, it leaves as it is, and its report says why."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.testing._internal.two_tensor import TwoTensor
from torch.utils import checkpoint

import freenorm
from freenorm._compile import rewrite
from freenorm._functional import norm_mlp
from support.backend import Block, check, functions, residual_block, rows, two_mlps

pytest_plugins = ["support.compile_fixtures"]
pytestmark = pytest.mark.usefixtures("traced_graphs")


def only_reason(report):
    (decision,) = report.decisions
    assert decision.function is None
    return decision.reason


@pytest.mark.parametrize(
    "formula",
    [
        lambda y: torch.exp(1j * y).imag,
        lambda y: y * float("inf") > 0,
        lambda y: torch.sigmoid(y * 1e300) + y**0,
        lambda y: torch.div(y, 0).tanh(),
        lambda y: torch.add(y, y, out=torch.empty_like(y)),
    ],
    ids=["complex", "infinite", "huge", "division_by_zero", "out"],
)
def test_any_formula_may_follow_a_linear_layer(formula):
    model = Block(lambda m, x: (formula(m.a(x)).float(), formula(m.b(m.norm(x))).float()))
    assert functions(check(model, rows(), context=torch.no_grad)) == ["norm_linear"]


def test_a_graph_with_nothing_to_fuse_reaches_inductor_itself(traced_graphs):
    def backend(module, inputs):
        graph, code = module.graph, module.code
        compiled = torch._dynamo.lookup_backend("freenorm")(module, inputs)
        assert module.graph is graph
        assert graph.python_code("self").src == code
        return compiled

    torch.compile(lambda x: x.sin().view(x.cos().size(0), -1), backend=backend, dynamic=True)(
        rows()
    )
    assert len(traced_graphs) == 1


@pytest.mark.parametrize(
    ("owner", "name"), [(torch.fx.Graph, "lint"), (norm_mlp, "checked_mlp")], ids=["ours", "traced"]
)
def test_a_rewrite_that_fails_leaves_every_graph_as_it_was(owner, name, monkeypatch, traced_graphs):
    """By the time of either failure, the outer graph has been rewritten."""
    works = getattr(owner, name)

    def fails(subject, *_):
        is_ours = not isinstance(subject, torch.fx.Graph) or "functional_norm_mlp" in str(
            subject.python_code("self").src
        )
        if is_ours:
            raise KeyError("a fault")
        return works(subject)

    monkeypatch.setattr(owner, name, fails)
    region = partial(checkpoint.checkpoint, two_mlps, use_reentrant=False)
    model, x = Block(lambda m, x: region(m, residual_block(m, x))), rows()
    with freenorm.record_fusions() as report:
        found = torch.compile(model, backend="freenorm", fullgraph=True)(x)
    assert "the rewrite failed" in only_reason(report)
    assert not any("freenorm" in each.code for each in rewrite.graph_modules(traced_graphs[-1]))
    torch.testing.assert_close(found, model(x))


def test_a_norm_over_two_dimensions_is_left():
    report = check(Block(lambda m, x: m.a(F.layer_norm(x, x.shape[-2:]))), rows())
    assert "last dimension" in only_reason(report)


def test_a_norm_under_control_flow_is_left():
    model = Block(lambda m, x: torch.cond(x.sum() > 0, lambda y: m.a(m.norm(y)), torch.sin, (x,)))
    assert "control flow" in only_reason(check(model, rows(), context=torch.no_grad))


def test_a_size_that_depends_on_the_data_is_left():
    model = Block(lambda m, x: m.a(m.norm(x[x[..., 0] > 0])))
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        (decision,) = check(model, rows()).left
    assert "depends on the data" in decision.reason


def test_a_tensor_subclass_is_left():
    model, x = Block(residual_block), TwoTensor(rows(), rows())
    with torch.no_grad(), freenorm.record_fusions() as report:
        found = torch.compile(model, backend="freenorm", fullgraph=True)(x)
        torch.testing.assert_close(found.b, model(x.b))
    assert "tensor subclass" in only_reason(report)


def tangent(f, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.vmap(f)(x),
        tangent,
        lambda f, x: torch.func.grad(lambda y: f(y).sin().sum())(x),
    ],
    ids=["vmap", "forward_mode", "grad"],
)
def test_a_function_transform_is_left(transform):
    model = Block(
        lambda m, x: transform(lambda y: m.a(y * y.square().mean(-1, True).add(1).rsqrt()), x)
    )
    assert not check(model, rows(), context=torch.no_grad).fused
