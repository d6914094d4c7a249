"""Show the build, the GPUs, and which paths work here."""

import argparse
import platform

import torch

import freenorm
from freenorm import _library, _operators


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    return "PyTorch finds no NVIDIA GPU, or no driver for one"


def _path_on(device: torch.device) -> str:
    x = torch.empty(128, 256, dtype=torch.bfloat16, device=device)
    try:
        plan = freenorm.explain(freenorm.linear_norm, x, x, norm="rms")
    except RuntimeError as error:
        return f"none: {error}"
    if plan.fused:
        return "fused kernels; cuBLASLt and the streaming norm for shapes that do not fuse"
    return f"{plan.kernel}, because {plan.reason}"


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
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        print(
            f"GPU {index:<4} {gpu.name}, sm_{gpu.major}{gpu.minor}, {gpu.multi_processor_count} SMs"
        )
        print(f"         bf16 and fp16: {_path_on(torch.device('cuda', index))}")
    print("CPU, fp32 and fp64 tensors run as PyTorch operators.")
