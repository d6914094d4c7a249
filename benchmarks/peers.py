"""Times freenorm beside Inductor, Quack and Liger, each peer at its fastest configuration.

The program needs a Hopper GPU. A peer that is missing is reported and skipped. To have both, run:
pip install quack-kernels==0.6.5 liger-kernel==0.8.7
"""

import argparse
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from importlib import import_module, metadata
from typing import Protocol

import torch
from peer_cases import CASES, name_of
from peer_liger import Liger
from peer_quack import Quack

from freenorm._bench import precompile, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._bench.workloads.workload import Results, Way, compiled

ALLOWED_ERROR = 2  # Relative to a result's norm, in units of its dtype's epsilon.
SEARCH_ROUNDS = 5  # For choosing among a peer's configurations.
TABLE = Table(
    dict.fromkeys(("compiled", "quack", "liger", "freenorm"), "10.1f"),
    ("speedup",),
    """
quack, liger  the fastest of the peer's configurations that give the right result
speedup       the fastest of the others, over freenorm""",
    geometric=True,
)


class Peer(Protocol):
    """Its ways must pickle, and import the peer only when they are called."""

    distribution: str  # Its name on PyPI.
    module: str

    def ways(self, case: RowWorkload) -> dict[str, Way]:
        """By the name of a configuration. There are none if the peer cannot do the work."""


def make_peers(*, autotunes: bool) -> dict[str, Peer]:
    return {"quack": Quack(autotunes), "liger": Liger(autotunes)}


def load(report: Report, peers: Mapping[str, Peer]) -> dict[str, Peer]:
    """Those that can be imported."""
    loaded = {}
    for name, peer in peers.items():
        try:
            import_module(peer.module)
            report.record(name, metadata.version(peer.distribution), "peers")
            loaded[name] = peer
        except Exception as error:  # A peer's own dependencies can fail in any way as they load.
            report.record(name, f"{type(error).__name__}: {error}", "skipped")
            print(f"{name} is skipped, as it does not load. {report.contents['skipped'][name]}")
    return loaded


@contextmanager
def compiling(cases: Sequence[RowWorkload], workers: int, device: str = "cuda") -> Iterator[None]:
    """Fills the disk caches during the `with` block. Whatever fails is tried again in its turn."""
    # An autotuner must not run here, as it might keep what it chose on a shared GPU.
    peers = make_peers(autotunes=False).values()
    jobs = precompile.baseline_jobs(cases)
    jobs += [(way, case) for case in cases for peer in peers for way in peer.ways(case).values()]
    print(f"Compiling {len(jobs)} baselines and configurations.", flush=True)
    with precompile.running(jobs, workers, device):
        yield
        # Inductor takes seconds to start in a process, even if its cache is full.
        compiled(lambda inputs: (-inputs["x"],))({"x": torch.zeros(8, device=device)})


def check(results: Results, reference: Results) -> None:
    for index, (result, truth) in enumerate(zip(results, reference, strict=True)):
        if result.shape != truth.shape:
            shapes = f"{list(result.shape)}; expected {list(truth.shape)}"
            raise ValueError(f"result {index} has shape {shapes}")
        error = float((result.float() - truth).norm() / truth.float().norm())
        if not error <= (bound := ALLOWED_ERROR * torch.finfo(torch.bfloat16).eps):
            raise ValueError(f"result {index} has an error of {error:.3g}; expected {bound:.3g}")


def fastest(
    report: Report,
    title: str,
    ways: Mapping[str, Way],
    sets: Sequence[timing.Inputs],
    reference: Results,
) -> Way | None:
    """The best of a peer's `ways` that agree with the reference. The others count as failures."""
    right = {}
    for name, way in ways.items():
        try:
            check(way(sets[0]), reference)
            timing.compare({name: way}, sets[:1], rounds=1)  # A way may fail only in a CUDA graph.
            right[name] = way
        except Exception as error:
            report.record(f"{title}, {name}", f"{type(error).__name__}: {error}", "failures")
    if not right:
        return None
    times = timing.compare(right, sets, SEARCH_ROUNDS)
    report.record(title, times, "searches")
    best = min(times, key=times.__getitem__)
    report.record(title, best, "configurations")
    return right[best]


def measure(
    report: Report, peers: Mapping[str, Peer], case: RowWorkload, device: str = "cuda"
) -> Row:
    torch.compiler.reset()
    sets = timing.input_sets(partial(case.make_inputs, device))
    reference = case.pytorch({name: tensor.float() for name, tensor in sets[0].items()})
    ways: dict[str, Way] = {"compiled": compiled(case.pytorch), "freenorm": case.ours}
    for way in ways.values():
        check(way(sets[0]), reference)
    for name, peer in peers.items():
        if best := fastest(report, f"{name} on {name_of(case)}", peer.ways(case), sets, reference):
            ways[name] = best
    times = timing.compare(ways, sets)
    others = [time for name, time in times.items() if name != "freenorm"]
    return times | {"speedup": min(others) / times["freenorm"]}


def main() -> None:
    operations = list(dict.fromkeys(case.operation for case in CASES))
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=operations,
        default=operations,
        metavar="WORK",
        help="any of %(choices)s; by default, all",
    )
    parser.add_argument(
        "--autotune",
        action="store_true",
        help="also try what the peers' autotuners pick, for which they compile many more kernels",
    )
    precompile.add_workers_argument(parser)
    add_json_argument(parser)
    arguments = parser.parse_args()
    report = Report("peers", arguments.json)
    cases = [case for case in CASES if case.operation in arguments.only]
    with compiling(cases, arguments.workers) if arguments.workers > 1 else nullcontext():
        peers = load(report, make_peers(autotunes=arguments.autotune))
    report.tabulate(TABLE, {name_of(it): partial(measure, report, peers, it) for it in cases})
    for title, name in report.contents.get("configurations", {}).items():
        print(f"{title}: {name}")
    for title, message in report.contents.get("failures", {}).items():
        print(f"{title} failed, and is left out. {message.splitlines()[0]}")


if __name__ == "__main__":
    main()
