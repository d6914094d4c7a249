"""Fills Inductor's disk cache in parallel, as compiling takes most of a benchmark's time."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from freenorm._cli.workload import Workload


def compile_baselines(workload: Workload, device: str) -> None:
    """Triton's kernels reach the disk too. Its choice among them ends with this process."""
    torch.compiler.reset()
    inputs = workload.make_inputs(device)
    for way in workload.compiled_ways().values():
        way(inputs)
    del inputs
    torch.cuda.empty_cache()


def fill_cache(workloads: Sequence[Workload], workers: int, device: str = "cuda") -> int:
    """Returns how many failed, as by running out of memory. Those compile when they are timed."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir  # Slow to import.

    # Inductor sets this only once it compiles, so this process might not find the workers' kernels.
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with ProcessPoolExecutor(workers, context) as pool:
        jobs = [pool.submit(compile_baselines, workload, device) for workload in workloads]
    return sum(job.exception() is not None for job in jobs)
