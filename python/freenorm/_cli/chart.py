"""Draw the benchmark's chart from the files that its --json wrote. Needs no GPU."""

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from freenorm._bench.suites import SUITES
from freenorm._bench.tables import Row
from freenorm._cli.selection import CUSTOM


class Case(NamedTuple):
    """Times are relative to that of the GEMMs alone."""

    suite: str
    options: str
    shape: str
    unfused: float
    freenorm: float

    @property
    def title(self) -> str:
        if self.suite not in SUITES:
            return self.suite
        workload = SUITES[self.suite][0]
        return workload.operation + ", training step" * workload.trains


class Results(NamedTuple):
    gpu: str
    dtype: str
    cases: Mapping[str, Case]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("files", nargs="+", type=Path, metavar="JSON", help="where cases repeat, the last counts")
    add("--output", type=Path, required=True, metavar="FILE.svg")
    add("--suites", nargs="+", metavar="SUITE", help="only these, in this order")


def why_not_drawable(flag: str, path: Path) -> str | None:
    if path.suffix != ".svg" or path.is_dir() or not path.parent.is_dir():
        return f"{flag} is {path}; expected an .svg file in a folder that exists"
    if importlib.util.find_spec("matplotlib") is None:
        return f"a chart needs matplotlib. Run: {sys.executable} -m pip install matplotlib"
    return None


def _case(name: str, row: Row) -> Case:
    suite, options, shape = name.split("/")
    ours = row["freenorm"] / row["matmul"]
    unfused = ours * row["speedup"]
    if not (0 < ours < math.inf and 0 < unfused < math.inf):
        raise ValueError(f"{name} has a time that is not positive and finite")
    return Case(suite, options, shape, unfused, ours)


def results_of(report: Mapping[str, Any]) -> Results:
    cases = {name: _case(name, row) for name, row in report["cases"].items() if "matmul" in row}
    return Results(str(report["gpu"]), str(report["dtype"]), cases)


def _read(path: Path) -> Results:
    try:
        return results_of(json.loads(path.read_bytes()))
    except OSError as error:
        sys.exit(f"chart: cannot read {path}: {error.strerror}")
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        sys.exit(f"chart: {path} is not from bench --json ({type(error).__name__}: {error})")


def _merge(paths: Sequence[Path]) -> Results:
    parts = [_read(path) for path in paths]
    first = parts[0]
    for path, part in zip(paths, parts, strict=True):
        if (part.gpu, part.dtype) != (first.gpu, first.dtype):
            sys.exit(
                f"chart: {path} is for {part.gpu} in {part.dtype};"
                f" expected {first.gpu} in {first.dtype}, as in {paths[0]}"
            )
    return first._replace(cases={name: case for it in parts for name, case in it.cases.items()})


def representatives(cases: Sequence[Case], suites: Sequence[str]) -> list[Case]:
    """Each suite's median case, or the slower of two. A lone suite and one's own shapes in full."""
    chosen = []
    for suite in suites:
        members = [case for case in cases if case.suite == suite]
        median = sorted(members, key=lambda case: case.freenorm)[len(members) // 2]
        chosen += members if len(suites) == 1 or suite == CUSTOM else [median]
    return chosen


def write(results: Results, path: Path, suites: Sequence[str] | None = None) -> None:
    from freenorm._bench import bars  # Nothing else needs matplotlib to be installed.

    cases = list(results.cases.values())
    present = list(dict.fromkeys(case.suite for case in cases))
    if not present:
        sys.exit("chart: none of the cases is of a linear layer or an MLP")
    if missing := [suite for suite in suites or () if suite not in present]:
        sys.exit(f"chart: --suites has {missing[0]}; expected any of {', '.join(present)}")
    chosen = representatives(cases, list(dict.fromkeys(suites or present)))
    groups = [
        bars.Group(it.title, f"{it.suite}: {it.options}, {it.shape}", it.unfused, it.freenorm)
        for it in chosen
    ]
    is_sample = len(chosen) < sum(case.suite in (suites or present) for case in cases)
    title = f"{results.gpu}, {results.dtype}" + ": the median case of each suite" * is_sample
    bars.draw(title, groups, path)
    print(f"The chart is in {path}")


def run(arguments: argparse.Namespace) -> None:
    if reason := why_not_drawable("--output", arguments.output):
        sys.exit(f"chart: {reason}")
    write(_merge(arguments.files), arguments.output, arguments.suites)
