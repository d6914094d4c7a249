"""What happens to a linear layer's result on its way to a sum and a norm."""

import pytest
import torch
import torch.nn.functional as F

import freenorm
from support.backend import WIDTH, Block, autocast, check, functions, options_of, rows

pytest_plugins = ["support.compile_fixtures"]


def drop_path(x):
    kept = x.new_empty((x.shape[0], 1, 1)).bernoulli_(0.7)
    return x * kept.div_(0.7)


def floored_drop_path(x):
    return x.div(0.7) * (0.7 + torch.rand(x.shape[0], 1, 1, dtype=x.dtype)).floor_()


def ada_ln(m, x):
    """The gain is computed after the sum, as the next block's is."""
    total = x + m.b(x[:, 0])[:, None] * m.a(x)
    scale, shift = m.c(x[:, 0]), m.d(x[:, 1])
    y = F.layer_norm(total, [WIDTH]) * (1 + scale[:, None]) + shift.unsqueeze(1)
    return y, total


# The branch, and the options that its call must have.
BRANCHES = {
    "dropout": (lambda m, y: F.dropout(y, 0.25), {"dropout"}),
    "layer_scale": (lambda m, y: m.gain * y, {"branch_scale"}),
    "drop_path": (lambda m, y: drop_path(y), {"branch_scale"}),
    "floored_drop_path": (lambda m, y: floored_drop_path(y), {"branch_scale"}),
    "constant": (lambda m, y: y * 0.22, {"branch_scale"}),
    "one_parameter": (lambda m, y: y * m.gain[0], {"branch_scale"}),
    "all_in_any_order": (
        lambda m, y: drop_path(F.dropout(y * m.gain, 0.25)) / 3,
        {"branch_scale", "dropout"},
    ),
    "sandwich": (
        lambda m, y: F.dropout(F.rms_norm(y, [WIDTH], m.gain, 1e-5), 0.25),
        {"branch_norm", "branch_norm_weight", "dropout"},
    ),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize(("branch", "options"), BRANCHES.values(), ids=BRANCHES)
def test_a_branch_runs_in_the_gemm(branch, options, dynamic, graphs):
    report = check(Block(lambda m, x: m.norm(x + branch(m, m.a(x)))), rows(), dynamic=dynamic)
    assert set(functions(report)) == {"linear_norm"}
    assert options_of(graphs[-1], freenorm.linear_norm)[0] >= options | {"residual"}


@pytest.mark.parametrize("context", [torch.enable_grad, autocast])
def test_ada_ln_and_its_gate(context, traced_graphs):
    assert functions(check(Block(ada_ln), rows(), context=context, tolerance=0.03)) == [
        "linear_norm"
    ]
    (options,) = options_of(traced_graphs[0], freenorm.linear_norm)
    assert options >= {"branch_scale", "norm_weight", "norm_bias", "zero_centered", "return_sum"}


def test_a_gate_may_be_spelled_with_addcmul(graphs):
    model = Block(lambda m, x: m.norm(torch.addcmul(x, m.b(x[:, :1]), m.a(x))))
    assert functions(check(model, rows())) == ["linear_norm"]


def test_norms_with_different_eps_are_no_sandwich(graphs):
    model = Block(lambda m, x: m.norm(x + F.rms_norm(m.a(x), [WIDTH], eps=0.5)))
    assert functions(check(model, rows())) == ["linear_norm", None]


def test_a_stream_in_16_bits_may_be_added_in_fp32(graphs):
    """vLLM's RMSNorm takes the residual, and returns the sum."""

    def wiring(m, x):
        total = m.a(x).to(torch.float32) + x.to(torch.float32)
        residual = total.to(x.dtype)
        y = total * torch.rsqrt(total.pow(2).mean(dim=-1, keepdim=True) + 1e-6)
        return y.to(x.dtype) * m.gain, residual

    report = check(Block(wiring).bfloat16(), rows(dtype=torch.bfloat16), tolerance=0.03)
    assert functions(report) == ["linear_norm"]


@pytest.mark.parametrize("is_global", [True, False])
def test_fallback_random_keeps_pytorchs_dropout(is_global, graphs):
    model = Block(lambda m, x: m.norm(x + F.dropout(m.a(x), 0.25)))
    with torch._inductor.config.patch(fallback_random=is_global):
        report = check(model, rows(), options={} if is_global else {"fallback_random": True})
    assert functions(report) == [None]
    assert "`fallback_random` asks for PyTorch's own dropout. To fuse it," in str(report)


@pytest.mark.parametrize("context", [torch.enable_grad, autocast])
def test_layers_whose_norm_is_in_another_graph(context, graphs):
    def wiring(m, x):
        x = x + F.dropout(m.a(x), 0.25)
        return x + m.gain * m.d(F.silu(m.b(x)) * m.c(x))

    report = check(Block(wiring), rows(), context=context, tolerance=0.03)
    assert [each.function for each in report.layers] == ["mlp", "linear"]
    assert not report.decisions
