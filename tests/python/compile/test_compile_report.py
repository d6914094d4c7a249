"""The report lists all that was left, with a cure where one is known, and idleness is told once."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from freenorm._compile import backend
from support.backend import WIDTH, Block, check, residual_block, rows

pytest_plugins = ["support.compile_fixtures"]


def adapted(m, x):
    return m.norm(x + (m.a(x) + 0.5 * m.c(m.b(x))))


def biased_attention(m, x):
    heads = x[:, None]
    return F.scaled_dot_product_attention(heads, heads, heads, x[0, :, :5])


# The wiring, the kind of what is left, a part of the reason, and a part of any cure.
LEFT = {
    "group_norm": (lambda m, x: m.a(F.group_norm(x, 1)), "norm", "group_norm", None),
    "normalize": (lambda m, x: m.a(F.normalize(x, dim=-1)), "norm", "normalize", None),
    "other_axis": (
        lambda m, x: m.a(x * x.square().mean(1, True).add(1e-5).rsqrt()),
        "norm",
        "last dimension",
        None,
    ),
    "alone": (lambda m, x: m.norm(x).sin(), "norm", "no linear layer", None),
    "lora": (adapted, "norm", "LoRA", "merge the adapters"),
    "bias": (biased_attention, "attention", "added to the scores", "boolean mask"),
}


@pytest.mark.parametrize(("wiring", "kind", "reason", "cure"), LEFT.values(), ids=LEFT)
def test_what_is_left_has_its_cause_and_its_cure(wiring, kind, reason, cure, graphs):
    report = check(Block(wiring), rows())
    (decision,) = report.left
    assert decision.kind == kind
    assert reason in decision.reason
    assert cure in decision.cure if cure else decision.cure is None
    assert ("To fuse it" in str(report)) == bool(cure)


def test_the_parts_of_an_opaque_layer_are_listed(graphs):
    layer = nn.TransformerEncoderLayer(WIDTH, 2, 32, batch_first=True).eval()
    report = check(layer, rows(), context=torch.no_grad)
    assert sorted(each.kind for each in report.decisions) == ["attention", "norm", "norm"]


@pytest.fixture
def warnings_of(monkeypatch, graphs):
    monkeypatch.setattr(backend, "_may_warn", True)

    def run(*wirings):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for wiring in wirings:
                check(Block(wiring), rows(), fullgraph=False)
        return [str(each.message) for each in caught if "freenorm" in str(each.message)]

    return run


def test_a_process_is_told_once_that_nothing_is_fused(warnings_of):
    (message,) = warnings_of(lambda m, x: m.norm(x).sin(), lambda m, x: m.rms(x).cos())
    assert "fused nothing" in message
    assert "no linear layer" in message


def fused_after_a_break(m, x):
    x = m.norm(x).sin()
    torch._dynamo.graph_break()
    return residual_block(m, x)


@pytest.mark.parametrize(
    "wirings",
    [[residual_block, lambda m, x: m.norm(x).sin()], [fused_after_a_break], [lambda m, x: m.a(x)]],
    ids=["fused_earlier", "fused_later", "no_norm"],
)
def test_it_is_not_told_otherwise(wirings, warnings_of):
    assert not warnings_of(*wirings)
