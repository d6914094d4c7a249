"""Times the planner's choice against the unfused path on seeded random shapes. Needs a Hopper GPU.

Run it after changing a kernel, a tile or the cost model.
"""

import argparse
import random
import statistics
import sys
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import NamedTuple

import torch

from freenorm._bench import timing
from freenorm._bench.suites import OPERATIONS, Operation
from freenorm._bench.workloads.workload import NORMS, Workload
from freenorm._cli.info import why_no_gpu
from freenorm._plan import forced

PLANNED = ("linear_norm", "norm_linear", "linear_norm_backward")
MAX_FLOPS = 1e12
MAX_ELEMENTS = 5e8
TOLERANCE = 1.03
ROUNDS = 3


class Result(NamedTuple):
    ratio: float  # The chosen path's time over the unfused one's.
    workload: Workload
    kernel: str


def workloads(operation: Operation, seed: int, multiples: Sequence[int]) -> Iterator[Workload]:
    """M from 1 to 10^6, and widths from 64 to 16384, each a multiple of one of `multiples`."""
    generator = random.Random(seed)

    def width() -> int:
        multiple = generator.choice(multiples)
        return int(2 ** generator.uniform(6, 14)) // multiple * multiple

    while True:
        m, k, n = int(10 ** generator.uniform(0, 6)), width(), width()
        if 2 * m * k * n <= MAX_FLOPS and m * (k + n) <= MAX_ELEMENTS:
            yield operation(generator.choice(NORMS), m, k, n, generator.random() < 0.5)


def measure(workload: Workload, device: str = "cuda") -> Result | None:
    """None if the planner chose that same path. One that is not fused may still have our GEMM."""
    without_fusion = partial(forced, "unfused", backward=workload.is_backward)
    make_inputs = partial(workload.make_inputs, device)
    kernel = workload.plan(make_inputs()).kernel
    with without_fusion():
        if workload.plan(make_inputs()).kernel == kernel:
            return None

    def unfused(inputs: timing.Inputs) -> object:
        with without_fusion():
            return workload.ours(inputs)

    candidates: dict[str, timing.Candidate] = {"chosen": workload.ours, "unfused": unfused}
    times = timing.compare(candidates, timing.input_sets(make_inputs), ROUNDS)
    return Result(times["chosen"] / times["unfused"], workload, kernel)


def summary(results: Sequence[Result], shapes: int) -> str:
    counted = f"{len(results)} of {shapes} shapes left the unfused path."
    if not results:
        return counted
    ratios = [result.ratio for result in results]
    misses = [
        f"\n{it.ratio:.2f} {it.workload}: {it.kernel}" for it in results if it.ratio > TOLERANCE
    ]
    return (
        f"{counted} Their time over its: geometric mean {statistics.geometric_mean(ratios):.2f},"
        f" worst {max(ratios):.2f}, {len(misses)} above {TOLERANCE}.{''.join(misses)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operation", choices=PLANNED, default="linear_norm")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--odd", action="store_true", help="a third of the widths are any number")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit(f"planner: needs a GPU, and {why_no_gpu()}")
    multiples = (1, 8, 64) if arguments.odd else (8, 64)
    sample = workloads(OPERATIONS[arguments.operation], arguments.seed, multiples)
    results = []
    for index, workload in enumerate(islice(sample, arguments.shapes), 1):
        result = measure(workload)
        results += [result] if result else []
        print(f"{index:4} {workload!s:36} {f'{result.ratio:.2f}' if result else 'unfused'}")
    print(f"{torch.cuda.get_device_name()}: {summary(results, arguments.shapes)}")


if __name__ == "__main__":
    main()
