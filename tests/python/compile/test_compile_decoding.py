"""Where each norm goes into the GEMM after it, the layers take the sums, except in decoding."""

import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code

import freenorm
from support.backend import (
    SCALAR_CODE,
    Block,
    autocast,
    calls,
    check,
    functions,
    perturb_vectors,
    pretend_planner,
    replace_inductor,
    rows,
)
from support.paths import kernels_run, poison_free_memory

pytest_plugins = ["support.compile_fixtures"]

LAYERS = 2
NORMS = ["norm_linear", "norm_mlp"] * LAYERS + ["norm_linear"]
IN_DECODING = ["norm_linear"] + [None] * 2 * LAYERS  # Only the first norm follows no sum.


@pytest.fixture
def planner(monkeypatch, fresh_dynamo):
    """With few rows, no norm gains by going into the GEMM before it."""
    with pretend_planner(monkeypatch, lambda operator, x: operator != "linear_norm"):
        yield


class DecoderLayer(nn.Module):
    """It has one weight for q, k and v, and one for the gate and the up projection."""

    def __init__(self, width, hidden):
        super().__init__()
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv, self.out = nn.Linear(width, 3 * width, False), nn.Linear(width, width, False)
        self.gate_up = nn.Linear(width, 2 * hidden, False)
        self.down = nn.Linear(hidden, width, False)

    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, dim=-1)
        x = x + self.out((q * k).sigmoid() * v)  # This stands for attention.
        gate, up = self.gate_up(self.norm2(x)).chunk(2, dim=-1)
        return x + self.down(F.silu(gate) * up)


def decoder(width, hidden):
    layers = [DecoderLayer(width, hidden) for _ in range(LAYERS)]
    head = nn.RMSNorm(width, 1e-5), nn.Linear(width, 3 * width, False)
    return perturb_vectors(nn.Sequential(*layers, *head)).bfloat16()


@torch.no_grad()
def test_inductor_adds_nothing_between_our_calls_but_attention(planner):
    model, x = decoder(16, 48), rows(4, 1, dtype=torch.bfloat16)
    options = SCALAR_CODE | {"fx_graph_cache": False}
    report, (code,) = run_and_get_code(check, model, x, tolerance=0.03, options=options)
    assert functions(report) == NORMS
    launches = re.findall(
        r"^ +(?:buf\d+ = )?(torch\.ops\.\w+|cpp_fused|extern_kernels)", code, re.M
    )
    ours = "torch.ops.freenorm"
    assert launches == [ours, "cpp_fused", ours, ours, ours] * LAYERS + [ours]


@torch.no_grad()
def test_in_decoding_the_sums_and_their_norms_are_left(fresh_dynamo, monkeypatch):
    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch):
        monkeypatch.setattr("freenorm._compile.planner._DECODE_ROWS", 4)
        report = check(decoder(16, 48), rows(4, 1, dtype=torch.bfloat16), tolerance=0.03)
    assert functions(report) == IN_DECODING
    assert all("rounds the residual sums less" in it.reason for it in report.left)
    assert [it.reason for it in report.layers] == ["it takes in the activation"] * LAYERS


@torch.no_grad()
def test_in_decoding_a_call_with_large_weights_is_left(fresh_dynamo, monkeypatch):
    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch, times=lambda _, x: 60.0 if x.shape[-1] == 48 else 10.0):
        monkeypatch.setattr("freenorm._compile.planner._DECODE_ROWS", 4)
        report = check(decoder(16, 48), rows(4, 1, dtype=torch.bfloat16), tolerance=0.03)
    assert functions(report) == IN_DECODING
    assert not report.layers


@pytest.mark.hopper
@pytest.mark.parametrize(("width", "hidden", "mlps"), [(2048, 5632, LAYERS), (4096, 14336, 0)])
@torch.no_grad()
def test_a_decoder_is_as_exact_as_with_inductor_alone(width, hidden, mlps, fresh_dynamo):
    with torch.device("cuda"):
        model, x = decoder(width, hidden), torch.randn(16, 1, width, dtype=torch.bfloat16)
    compiled = torch.compile(model, backend="freenorm", fullgraph=True)
    with freenorm.record_fusions() as report:
        compiled(x)
    assert functions(report) == IN_DECODING, report
    kernels = kernels_run(lambda: compiled(x))
    assert len(report.layers) == mlps, report
    assert sum("freenorm" in name for name in kernels) == 1 + 2 * mlps, kernels
    poison_free_memory()
    found, usual = compiled(x), torch.compile(model)(x)
    exact = model.double()(x.double())
    assert (found - exact).norm() <= 1.2 * (usual - exact).norm()


def seam(m, x):
    total = x + m.a(x.cos())
    return m.b(m.norm(total)).sin(), total


def sum_into_the_product(m, x):
    total = m.a(x.cos())
    total += x
    return m.b(m.norm(total))


def sum_into_the_residual(m, x):
    residual = x.sin()
    alias = residual.view(-1)
    residual += m.a(x)
    return m.b(m.norm(residual)), alias


def product_needed_too(m, x):
    product = m.a(x)
    return m.b(m.norm(product + x)), product


def input_written_in_between(m, x):
    y = x + 1
    product = m.a(y)
    y.mul_(2)
    return m.b(m.norm(product + x)), y


def residual_reshaped_later(m, x):
    residual = x + 1
    return m.b(m.norm(m.a(x) + residual)), residual.transpose_(0, 1)


def mode_changed_in_between(m, x):
    with autocast():
        product = m.a(x)
    return m.b(m.norm(product + x))


def two_norms_of_one_sum(m, x):
    total = x + m.a(x)
    return m.b(m.norm(total)), m.c(m.rms(total))


# The wiring, and how many calls of `linear` it gets.
SUMS = {
    "seam": (seam, 1),
    "in_place": (sum_into_the_product, 1),
    "before_an_mlp": (lambda m, x: m.c(F.gelu(m.b(m.norm(m.a(x) + x)))), 1),
    "two_layers": (lambda m, x: m.c(m.norm(m.a(x) + m.b(x))), 1),
    "two_norms": (two_norms_of_one_sum, 1),
    "no_residual": (lambda m, x: m.b(m.norm(m.a(x))), 0),
    "broadcast": (lambda m, x: m.b(m.norm(m.a(x) + x[:1])), 0),
    "scaled": (lambda m, x: m.b(m.norm(torch.add(m.a(x), x, alpha=2))), 0),
    "layer_is_taken": (lambda m, x: m.b(m.norm(x + m.a(m.rms(x)))), 0),
    "into_the_residual": (sum_into_the_residual, 0),
    "product_needed_too": (product_needed_too, 0),
    "written_in_between": (input_written_in_between, 0),
    "reshaped_later": (residual_reshaped_later, 0),
    "mode_changed": (mode_changed_in_between, 0),
}


@pytest.mark.parametrize(("wiring", "count"), SUMS.values(), ids=SUMS)
def test_the_layer_before_takes_the_sum_unless_that_changes_the_program(
    wiring, count, traced_graphs
):
    report = check(Block(wiring), rows(), context=torch.no_grad)
    assert not report.left
    assert len(calls(traced_graphs[0], freenorm.linear)) == count
    assert ("its input comes from linear" in str(report)) == (count > 0)


@pytest.mark.parametrize("dynamic", [False, True])
def test_the_call_trains(dynamic, traced_graphs):
    assert functions(check(Block(seam), rows(), dynamic=dynamic)) == ["norm_linear"]
    assert calls(traced_graphs[-1], freenorm.linear)


def test_a_norm_that_is_left_leaves_its_input_too(graphs):
    assert functions(check(Block(lambda m, x: m.norm(x + m.a(x))), rows())) == [None]
    assert not calls(graphs[0], freenorm.linear)


def test_a_layer_that_the_planner_gives_to_cublas_is_left(monkeypatch, fresh_dynamo):
    def widening(m, x):
        return m.b(m.norm(x + F.linear(x[..., :8], m.a.weight[:, :8])))

    graphs = replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch, lambda _, x: x.shape[-1] > 8):
        assert functions(check(Block(widening), rows())) == ["norm_linear"]
    assert not calls(graphs[0], freenorm.linear)


@pytest.mark.parametrize(("stream", "count"), [(torch.bfloat16, 1), (torch.float32, 0)], ids=str)
def test_a_sum_in_place_is_not_promoted(stream, count, traced_graphs):
    def wiring(m, x):
        residual = x.to(stream)
        total = m.a(x).add_(residual)
        return m.b(F.rms_norm(total, total.shape[-1:])), total, residual

    with torch.no_grad():
        report = check(Block(wiring), rows(), context=autocast, tolerance=0.02)
    assert functions(report) == ["norm_linear"]
    assert len(calls(traced_graphs[0], freenorm.linear)) == count
