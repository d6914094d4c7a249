"""Times the planner's choice against the unfused path on seeded random shapes. Needs a Hopper GPU.

Run it after changing a kernel, a tile or the cost model.
"""

import argparse
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from statistics import geometric_mean

from freenorm._bench import timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.suites import OPERATIONS
from freenorm._bench.workloads.workload import NORMS, Workload
from freenorm._plan import forced

PLANNED = ("linear_norm", "norm_linear", "linear_norm_backward")
MAX_FLOPS = 1e12
MAX_ELEMENTS = 5e8
TOLERANCE = 1.03  # A choice that takes longer than the unfused path by this factor is a miss.
ROUNDS = 3


def workloads(
    kind: Callable[..., Workload], seed: int, multiples: Sequence[int]
) -> Iterator[Workload]:
    """M from 1 to 10^6, and widths from 64 to 16384, each a multiple of one of `multiples`."""
    generator = random.Random(seed)

    def width() -> int:
        multiple = generator.choice(multiples)
        return int(2 ** generator.uniform(6, 14)) // multiple * multiple

    while True:
        m, k, n = int(10 ** generator.uniform(0, 6)), width(), width()
        if 2 * m * k * n <= MAX_FLOPS and m * (k + n) <= MAX_ELEMENTS:
            yield kind(generator.choice(NORMS), m, k, n, has_extras=generator.random() < 0.5)


def measure(workload: Workload, device: str = "cuda") -> tuple[float, str] | None:
    """The chosen kernel's speed-up over the unfused path, and its name. None if it is that path."""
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
    return times["unfused"] / times["chosen"], kernel


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operation", choices=PLANNED, default="linear_norm")
    parser.add_argument("--shapes", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--odd", action="store_true", help="a third of the widths are any number")
    add_json_argument(parser)
    arguments = parser.parse_args()
    report = Report("planner", arguments.json)
    name = f"planner/{arguments.operation}/--seed {arguments.seed}" + " --odd" * arguments.odd
    multiples = (1, 8, 64) if arguments.odd else (8, 64)
    sample = workloads(OPERATIONS[arguments.operation], arguments.seed, multiples)
    speedups, row = [], {}
    for index, workload in enumerate(islice(sample, arguments.shapes), 1):
        outcome = "unfused"
        if measured := measure(workload):
            speedup, kernel = measured
            speedups.append(speedup)
            row = {"mean_speedup": geometric_mean(speedups), "least_speedup": min(speedups)}
            outcome = f"{speedup:.2f}" + f", a miss: {kernel}" * (speedup * TOLERANCE < 1)
        print(f"{index:4} {workload!s:36} {outcome}")
        report.record(name, row | {"shapes": index, "chosen": len(speedups)})
    print(f"{report.contents['gpu']}: {len(speedups)} of {arguments.shapes} left the unfused path")
    print(", ".join(f"{key} {value:.2f}" for key, value in row.items()))


if __name__ == "__main__":
    main()
