"""Times what GPUs other than Hopper run, beside PyTorch. Any GPU from Ampere on can run it."""

import argparse
import gc
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

import freenorm
from freenorm._bench import memory, timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.suites import SUITES
from freenorm._bench.tables import Row, Table
from freenorm._bench.workloads import gemm
from freenorm._bench.workloads.workload import Way, Workload

TABLE = Table(
    dict.fromkeys(("pytorch", "freenorm"), "10.1f") | {"memory": "8.2f"},
    ("speedup",),
    """
pytorch   the faster of eager and compiled PyTorch, with a Triton kernel for attention
freenorm  the call under freenorm.portable()
memory    freenorm's peak over that baseline's
speedup   pytorch / freenorm""",
    geometric=True,
)
_SEAM = gemm.LinearNorm("rms", 16384, 4096, 4096, has_extras=True)
_ATTENTION = [SUITES["attention_options"][0], SUITES["attention_long"][1]]
WORKLOADS: list[Workload] = [
    gemm.LinearNorm("rms", 262144, 512, 512),
    gemm.LinearNorm("layer", 32768, 768, 768, has_extras=True),
    _SEAM,
    replace(_SEAM, dtype=torch.float16),
    SUITES["pre_llm"][0],
    gemm.LinearNormBackward("rms", 262144, 1024, 1024),
    gemm.LinearNormLinear("rms", 262144, 512, 512, trains=True),
    *SUITES["mlp_train"],
    *_ATTENTION,
    *(replace(each, trains=True) for each in _ATTENTION),
]


def _peak_bytes(way: Way, inputs: timing.Inputs) -> int:
    gc.collect()
    return memory.peak_bytes(partial(way, inputs))


def measure(workload: Workload, device: str = "cuda") -> Row:
    torch.compiler.reset()
    sets = timing.input_sets(partial(workload.make_inputs, device))
    eager = {
        name: way for name, way in workload.eager_ways().items() if name in ("eager", "freenorm")
    }
    compiled = {name: way for name, way in workload.compiled_ways().items() if name != "norm"}
    ways = eager | compiled
    with freenorm.portable():
        times = timing.compare(ways, sets)
        best = min(ways.keys() - {"freenorm"}, key=lambda name: times[name])
        ours, theirs = (_peak_bytes(ways[name], sets[0]) for name in ("freenorm", best))
    row = {"pytorch": times[best], "freenorm": times["freenorm"], "memory": ours / theirs}
    return row | {"speedup": row["pytorch"] / row["freenorm"]}


def _name(workload: Workload) -> str:
    parts = [workload.operation, *["fp16"] * (workload.dtype == torch.float16), str(workload)]
    return "/".join(["portable_train" if workload.trains else "portable", *parts])


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    report = Report("portable", parser.parse_args(arguments).json)
    report.tabulate(TABLE, {_name(each): partial(measure, each) for each in WORKLOADS})


if __name__ == "__main__":
    main()
