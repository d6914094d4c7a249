"""Makes the command line's workloads small and quick enough for the CPU."""

from dataclasses import replace

import torch

from freenorm._bench.workloads.attention import Gdpa


def tiny(workload):
    if isinstance(workload, Gdpa):
        outlier = workload.outlier and 20
        keys = 7 if workload.keys == workload.max_length else workload.keys
        return replace(workload, batch=3, max_length=7, heads=2, outlier=outlier, keys=keys)
    return replace(workload, m=24, k=16 if workload.has_gemm else 32, n=32)


def in_fp64(inputs):
    """On the CPU, where the baselines are plain PyTorch."""
    return {n: t.cpu().double() if t.is_floating_point() else t.cpu() for n, t in inputs.items()}


def trace_only(monkeypatch):
    """Inductor's decompositions and its choice of what to save, without its slow C++ compiler."""
    real = torch.compile

    def compile_quickly(function, options, **others):
        return real(function, backend="aot_eager_decomp_partition", **others)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    torch.compiler.reset()
