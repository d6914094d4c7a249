"""Loads the compiled operators, and warns if a machine with an NVIDIA driver cannot use them."""

import ctypes
import warnings
from pathlib import Path

import torch

LIBRARY = Path(__file__).parents[1] / "libfreenorm_torch.so"

torch.library.define("freenorm::_cuda_version", "() -> int")


def _release(version: int) -> tuple[int, int]:
    return version // 1000, version % 1000 // 10


def built_with() -> tuple[int, int]:
    """The major and the minor version of the library's CUDA."""
    return _release(torch.ops.freenorm._cuda_version())


def _driver() -> tuple[int, int] | None:
    """The latest CUDA that the driver runs. Asking does not start CUDA, so a fork stays safe."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return None
    return _release(version.value) if version.value else None  # The toolkit's stub tells none.


def _failure(driver: tuple[int, int] | None) -> str | None:
    if not LIBRARY.exists():
        return "freenorm was built without nvcc, so it has no GPU kernels"
    if torch.version.hip:
        return "freenorm's GPU kernels need CUDA, and this PyTorch uses ROCm"
    try:
        torch.ops.load_library(str(LIBRARY))  # type: ignore[no-untyped-call]
    except OSError as error:
        return f"freenorm's GPU kernels did not load: {error.__cause__ or error}"
    # A driver runs the machine code of every toolkit with its major version.
    if driver and driver[0] < built_with()[0]:
        return (
            f"freenorm's GPU kernels need a driver for CUDA {built_with()[0]},"
            f" and this one is for CUDA {driver[0]}.{driver[1]}"
        )
    return None


def load() -> str | None:
    """Returns why the kernels cannot run, or None."""
    driver = _driver()
    failure = _failure(driver)
    if failure and driver and torch.version.cuda:
        major = torch.version.cuda.partition(".")[0]
        warnings.warn(
            f"{failure}. Every call will run as PyTorch operators, which is right but slow. Install"
            f" freenorm's wheel for CUDA {major}, as this PyTorch has, or build with such an nvcc.",
            stacklevel=1,
        )
    return failure
