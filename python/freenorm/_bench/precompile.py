"""Fills the compilers' disk caches in parallel, as compiling takes most of a benchmark's time."""

import argparse
import multiprocessing
import os
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial

import torch

from freenorm._bench.timing import Candidate, Inputs
from freenorm._bench.workloads.workload import Workload

DEFAULT_WORKERS = min(8, (os.cpu_count() or 1) // 2)

Job = tuple[Candidate, Workload]  # One call on the workload's inputs. Both must pickle.


def add_workers_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--workers",
        type=int,
        default=DEFAULT_WORKERS,
        metavar="N",
        help="processes that compile the baselines beforehand, or 0; by default, %(default)s",
    )


def _call_baseline(workload: Workload, way: str, inputs: Inputs) -> None:
    """Triton's kernels reach the disk too, but the choice among them ends with this process."""
    torch.compiler.reset()
    workload.compiled_ways()[way](inputs)


def baseline_jobs(workloads: Sequence[Workload]) -> list[Job]:
    slowest_first = sorted(workloads, key=lambda workload: not workload.trains)
    return [
        (partial(_call_baseline, workload, way), workload)
        for workload in slowest_first
        for way in workload.compiled_ways()
    ]


def _run(candidate: Candidate, workload: Workload, device: str) -> None:
    try:
        candidate(workload.make_inputs(device))
    except Exception as error:
        # A compiler's own exception may not unpickle, which would break the whole pool.
        raise RuntimeError(str(error)) from None
    torch.cuda.empty_cache()


@contextmanager
def running(jobs: Sequence[Job], workers: int, device: str) -> Iterator[list[Future[None]]]:
    """The jobs run in other processes during the `with` block, whose end waits for them."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir  # Slow to import.

    # Inductor sets this only once it compiles, so this process might not find the workers' kernels.
    os.environ["TRITON_CACHE_DIR"] = triton_cache_dir(0)
    context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
    with ProcessPoolExecutor(workers, context) as pool:
        yield [pool.submit(_run, *job, device) for job in jobs]


def fill_cache(workloads: Sequence[Workload], workers: int, device: str = "cuda") -> int:
    """Returns how many baselines failed, as for lack of memory. Those compile when timed."""
    with running(baseline_jobs(workloads), workers, device) as futures:
        return sum(future.exception() is not None for future in futures)
