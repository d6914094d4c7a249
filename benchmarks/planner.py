"""Times the planner's choice against the unfused path on seeded random shapes. Needs a Hopper GPU.

Run it after changing a kernel, a tile or the cost model.
"""

import argparse
import random
import statistics
from collections.abc import Iterator
from itertools import islice

import torch

from freenorm._cli import timing
from freenorm._cli.suites import OPERATIONS, Operation
from freenorm._cli.workload import NORMS, Workload
from freenorm._plan import forced

PLANNED = ("linear_norm", "norm_linear", "linear_norm_backward")
MAX_FLOPS = 1e12
MAX_ELEMENTS = 5e8
TOLERANCE = 1.03


def workloads(operation: Operation, seed: int) -> Iterator[Workload]:
    """M from 1 to 10^6, and widths from 64 to 16384: half multiples of 64, half only of 8."""
    generator = random.Random(seed)

    def width() -> int:
        multiple = generator.choice([8, 64])
        return int(2 ** generator.uniform(6, 14)) // multiple * multiple

    while True:
        m, k, n = int(10 ** generator.uniform(0, 6)), width(), width()
        if 2 * m * k * n <= MAX_FLOPS and m * (k + n) <= MAX_ELEMENTS:
            yield operation(generator.choice(NORMS), m, k, n, generator.random() < 0.5)


def time_ratio(workload: Workload) -> float | None:
    """The chosen path's time over the unfused one's, or None if they are the same path."""
    if not workload.plan(workload.make_inputs()).fused:
        return None

    def unfused(inputs: timing.Inputs) -> object:
        with forced("unfused", backward=workload.is_backward):
            return workload.ours(inputs)

    candidates: dict[str, timing.Candidate] = {"chosen": workload.ours, "unfused": unfused}
    times = timing.compare(candidates, timing.input_sets(workload.make_inputs), rounds=3)
    return times["chosen"] / times["unfused"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operation", choices=PLANNED, default="linear_norm")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    ratios = []
    sample = workloads(OPERATIONS[arguments.operation], arguments.seed)
    for index, workload in enumerate(islice(sample, arguments.shapes), 1):
        ratio = time_ratio(workload)
        ratios += [] if ratio is None else [ratio]
        print(f"{index:4} {workload!s:36} {'unfused' if ratio is None else f'{ratio:.2f}'}")
    if ratios:
        print(
            f"{torch.cuda.get_device_name()}: {len(ratios)} of {arguments.shapes} shapes fused."
            f" Their time over the unfused: geometric mean {statistics.geometric_mean(ratios):.2f},"
            f" worst {max(ratios):.2f}, {sum(r > TOLERANCE for r in ratios)} above {TOLERANCE}."
        )


if __name__ == "__main__":
    main()
