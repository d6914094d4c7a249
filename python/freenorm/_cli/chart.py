"""Draw the benchmark's chart from the files that its --json wrote. Needs no GPU."""

import argparse
import importlib.util
import json
import math
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from freenorm._bench.suites import SUITES
from freenorm._cli.selection import CUSTOM

# By a case's name: the unfused time and freenorm's, relative to that of the GEMMs alone.
Cases = dict[str, tuple[float, float]]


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


def results_of(report: Mapping[str, Any]) -> tuple[tuple[str, str], Cases]:
    """The run's GPU and dtype, and those of its cases that have a GEMM."""
    cases = {}
    for name, row in report["cases"].items():
        if "matmul" in row:
            ours = row["freenorm"] / row["matmul"]
            if not (0 < ours < math.inf and 0 < row["speedup"] < math.inf):
                raise ValueError(f"{name} has a time that is not positive and finite")
            cases[name] = ours * row["speedup"], ours
    return (str(report["gpu"]), str(report["dtype"])), cases


def write(setup: tuple[str, str], cases: Cases, path: Path, suites: Sequence[str] = ()) -> None:
    """Draws each suite's median case, or all cases of a lone suite and of one's own shapes."""
    from freenorm._bench import bars  # Nothing else needs matplotlib to be installed.

    present = list(dict.fromkeys(name.split("/")[0] for name in cases))
    if not present:
        sys.exit("chart: none of the cases is of a linear layer or an MLP")
    if missing := [suite for suite in suites if suite not in present]:
        sys.exit(f"chart: --suites has {missing[0]}; expected any of {', '.join(present)}")
    suites = list(dict.fromkeys(suites or present))
    groups, title = [], ", ".join(setup)
    for suite in suites:
        names = [name for name in cases if name.startswith(f"{suite}/")]
        if len(names) > 1 and len(suites) > 1 and suite != CUSTOM:
            names = [sorted(names, key=lambda name: cases[name][1])[len(names) // 2]]
            title = f"{', '.join(setup)}: the median case of each suite"
        first = SUITES[suite][0] if suite in SUITES else None
        operation = first.operation + ", training step" * first.trains if first else suite
        for name in names:
            detail = name.replace("/", ": ", 1).replace("/", ", ")
            groups.append(bars.Group(operation, detail, *cases[name]))
    bars.draw(title, groups, path)
    print(f"The chart is in {path}")


def run(arguments: argparse.Namespace) -> None:
    if reason := why_not_drawable("--output", arguments.output):
        sys.exit(f"chart: {reason}")
    first, merged = None, {}
    for path in arguments.files:
        try:
            setup, cases = results_of(json.loads(path.read_bytes()))
        except OSError as error:
            sys.exit(f"chart: cannot read {path}: {error.strerror}")
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            sys.exit(f"chart: {path} is not from bench --json ({type(error).__name__}: {error})")
        first = first or setup
        if setup != first:
            expected = f"expected {' in '.join(first)}, as in {arguments.files[0]}"
            sys.exit(f"chart: {path} is for {' in '.join(setup)}; {expected}")
        merged.update(cases)
    write(setup, merged, arguments.output, arguments.suites or ())
