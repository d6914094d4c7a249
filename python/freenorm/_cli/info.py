"""Show the build, the GPUs, and which paths work here."""

import argparse
import platform
from collections.abc import Callable
from functools import partial

import torch

import freenorm
from freenorm._ops import library as _library
from freenorm._ops import operators as _operators


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    return "PyTorch finds no NVIDIA GPU, or no driver for one"


def _path(explain: Callable[[], freenorm.Plan], if_fused: str) -> str:
    try:
        plan = explain()
    except RuntimeError as error:
        return f"none: {error}"
    return if_fused if plan.fused else f"{plan.kernel}, because {plan.reason}"


def _paths_on(device: torch.device) -> dict[str, str]:
    x = torch.empty(8192, 256, dtype=torch.bfloat16, device=device)  # Where fusion clearly gains.
    weight = x[:256]
    q = x[:128].view(1, 128, 2, 128)
    return {
        "linear layers": _path(
            partial(freenorm.explain, freenorm.linear_norm, x, weight, norm="rms"),
            "fused kernels; cuBLASLt and the streaming norm for shapes that do not fuse",
        ),
        "attention": _path(
            partial(freenorm.explain, freenorm.flash_norm_attention, q, q, q),
            "fused kernels; PyTorch operators for calls that do not fuse",
        ),
    }


def _print_paths(device: torch.device) -> None:
    for operations, path in _paths_on(device).items():
        print(f"         {operations} in bf16 and fp16: {path}")


def run(_: argparse.Namespace) -> None:
    print(f"freenorm {freenorm.__version__}")
    print(f"Python   {platform.python_version()}")
    print(f"PyTorch  {torch.__version__}")
    if _library.LOAD_FAILURE:
        print(f"Kernels  none: {_library.LOAD_FAILURE}")
    else:
        major, rest = divmod(_operators.cuda_version(), 1000)
        print(f"Kernels  built with CUDA {major}.{rest // 10}")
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
