"""Fills Inductor's disk cache in parallel, as compiling takes most of a benchmark's time."""

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor

import torch

from freenorm._bench.workloads.workload import Workload


def compile_baseline(workload: Workload, way: str, device: str) -> None:
    """Triton's kernels reach the disk too, but the choice among them ends with this process."""
    torch.compiler.reset()
    try:
        workload.compiled_ways()[way](workload.make_inputs(device))
    except Exception as error:
        # A compiler's own exception may not unpickle, which would break the whole pool.
        raise RuntimeError(str(error)) from None
    torch.cuda.empty_cache()


def fill_cache(workloads: Sequence[Workload], workers: int, device: str = "cuda") -> int:
    """Returns how many baselines failed, as for lack of memory. Those compile when timed."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir  # Slow to import.

    # Inductor sets this only once it compiles, so this process might not find the workers' kernels.
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    slowest_first = sorted(workloads, key=lambda workload: not workload.trains)
    with ProcessPoolExecutor(workers, context) as pool:
        jobs = [
            pool.submit(compile_baseline, workload, way, device)
            for workload in slowest_first
            for way in workload.compiled_ways()
        ]
    return sum(job.exception() is not None for job in jobs)
