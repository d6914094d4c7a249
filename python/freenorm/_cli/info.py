"""Show the build, the GPUs, and which paths work here."""

import argparse
import platform
from collections.abc import Callable
from functools import partial

import torch

import freenorm
from freenorm._bench.report import why_no_gpu
from freenorm._ops import library, loading


def _print_paths(device: torch.device) -> None:
    x = torch.empty(8192, 256, dtype=torch.bfloat16, device=device)  # Where fusion clearly gains.
    q = x[:128].view(1, 128, 2, 128)

    def show(operations: str, explain: Callable[[], freenorm.Plan], otherwise: str) -> None:
        try:
            plan = explain()
            unfused = f"{plan.kernel}, because {plan.reason}"
            path = f"fused kernels; {otherwise} that do not fuse" if plan.fused else unfused
        except RuntimeError as error:
            path = f"none: {error}"
        print(f"         {operations} in bf16 and fp16: {path}")

    linear = partial(freenorm.explain, freenorm.linear_norm, x, x[:256], norm="rms")
    show("linear layers", linear, "cuBLASLt and the streaming norm for shapes")
    attention = partial(freenorm.explain, freenorm.flash_norm_attention, q, q, q)
    show("attention", attention, "portable kernels, SDPA or PyTorch operators for calls")


def run(_: argparse.Namespace) -> None:
    print(f"freenorm {freenorm.__version__}")
    print(f"Python   {platform.python_version()}")
    print(f"PyTorch  {torch.__version__}")
    if library.LOAD_FAILURE:
        print(f"Kernels  none: {library.LOAD_FAILURE}")
    else:
        major, minor = loading.built_with()
        print(f"Kernels  built with CUDA {major}.{minor}")
    if not torch.cuda.is_available():
        print(f"GPU      none: {why_no_gpu()}")
        _print_paths(torch.device("cpu"))
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(
            f"GPU {index:<4} {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
        )
        _print_paths(torch.device("cuda", index))
    print("CPU, fp32 and fp64 tensors run as PyTorch operators.")
