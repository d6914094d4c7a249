"""Through the real planner and Inductor, a compiled model runs our kernels."""

import re

import pytest
import torch
import torch.nn.functional as F

import freenorm
from support.backend import (
    Block,
    assert_close_in_norm,
    check,
    functions,
    replace_inductor,
    step,
    two_mlps,
)
from support.paths import kernels_run

pytest_plugins = ["support.compile_fixtures"]
pytestmark = [pytest.mark.hopper, pytest.mark.usefixtures("fresh_dynamo")]

# Near sizes at which the benchmarks find every fusion to gain.
SHAPE = (256, 1000, 512)


def make(wiring, dtype):
    model = Block(wiring, SHAPE[-1]).to("cuda", dtype)
    return model, torch.randn(SHAPE, device="cuda", dtype=dtype)


def count_our_gemms(function, *, backward=False):
    ours = [name for name in kernels_run(function) if "freenorm" in name and "gemm_kernel" in name]
    return sum(("NormBackward" in name) == backward for name in ours)


def pre_norm(m, x):
    x = x + m.b(F.gelu(m.a(m.rms(x))).tanh())
    return m.c(m.norm(x))


def test_a_training_step_has_both_passes_of_each_norm_in_a_gemm():
    model, x = make(pre_norm, torch.bfloat16)
    report = check(model, x, tolerance=0.03, dynamic=True)
    assert functions(report) == ["norm_linear", "linear_norm_linear"], report
    compiled = torch.compile(model, backend="freenorm", fullgraph=True, dynamic=True)
    assert count_our_gemms(lambda: step(model, [x], function=compiled), backward=True) == 2


def test_a_training_step_leaves_pytorch_no_activation_of_an_mlp():
    model, x = make(two_mlps, torch.bfloat16)
    report = check(model, x, tolerance=0.03)
    assert functions(report) == ["linear_norm", "mlp_norm", "norm_mlp"], report
    compiled = torch.compile(model, backend="freenorm", fullgraph=True)
    names = kernels_run(lambda: step(model, [x], function=compiled))
    others = [name for name in names if "freenorm" not in name]
    assert not [name for name in others if re.search("gelu|silu|sigmoid", name, re.IGNORECASE)]


def masked_attention(m, x):
    q, k, v = (layer(x).unflatten(-1, (-1, 64)).transpose(1, 2) for layer in (m.a, m.b, m.c))
    positions = torch.arange(x.shape[1], device=x.device)
    return F.scaled_dot_product_attention(q, k, v, positions[:, None] // 300 == positions // 300)


def test_sdpa_with_a_mask_runs_in_our_kernels_in_both_passes():
    model, x = make(masked_attention, torch.bfloat16)
    model.a.bias = model.b.bias = model.c.bias = None  # Large means make 16-bit attention inexact.
    report = check(model, x[:8], tolerance=0.03)
    assert functions(report) == ["gdpa"], report
    compiled = torch.compile(model, backend="freenorm", fullgraph=True)
    names = " ".join(kernels_run(lambda: step(model, [x[:8]], function=compiled)))
    assert re.findall(r"long_attention_(\w+)<", names) == ["forward", "backward"]


def test_autocast_fuses_with_fp32_parameters():
    model, x = make(lambda m, x: m.b(m.norm(x + m.a(x))), torch.float32)
    with torch.no_grad(), torch.autocast("cuda", torch.bfloat16):
        report = check(model, x, tolerance=0.03)
        assert functions(report) == ["linear_norm_linear"], report
        compiled = torch.compile(model, backend="freenorm", fullgraph=True)
        assert count_our_gemms(lambda: step(model, [x], function=compiled)) >= 1


def test_a_cuda_graph_replays_the_fused_kernel():
    model, x = make(lambda m, x: m.norm(x + m.a(x)), torch.bfloat16)
    compiled = torch.compile(model, backend="freenorm", mode="reduce-overhead")
    with torch.no_grad(), freenorm.record_fusions() as report:
        for _ in range(3):  # To warm up, to record and to replay.
            assert_close_in_norm([compiled(x.normal_())], [model(x)], 0.03)
        assert count_our_gemms(lambda: compiled(x)) == 1
    assert functions(report) == ["linear_norm"], report


def test_the_planner_leaves_a_width_that_the_kernels_refuse(monkeypatch):
    replace_inductor(monkeypatch, "eager")
    model = Block(lambda m, x: m.norm(m.a(x)), 100).to("cuda", torch.bfloat16)
    x = torch.randn(64, 100, device="cuda", dtype=torch.bfloat16)
    plan = freenorm.explain(freenorm.linear_norm, x, model.a.weight, norm="layer")
    (decision,) = check(model, x, tolerance=0.03).left
    assert decision.reason == f"as linear_norm, {plan.reason}"
