"""Adds runs' results to benchmarks/results.json, and writes docs/benchmarks.md's tables from it.

A table stands between two markers in the page, such as
`<!-- table: mlp mlp_train; by pass; freenorm compiled speedup matmul -->` and `<!-- end -->`.
The first marker gives the suites, which cases stand side by side (by norm, pass or nothing), and
the columns.
"""

import argparse
import json
import re
import sys
from pathlib import Path
from typing import Any

Cases = dict[str, dict[str, float]]
Results = dict[str, Cases]  # By the GPU, versions and dtype that the cases were measured with.

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"
RESULTS = Path(__file__).with_name("results.json")
MARKED = re.compile(r"(<!-- table: ([^;]+); by (\w+); ([^;]+?) -->\n).*?(?=<!-- end -->)", re.S)
# Every other suite is `freenorm bench`'s.
PROGRAMS = ("models", "host_cost", "neighbours", "peers", "blocks", "losses", "sdpa", "portable")
ON_EACH_GPU = ("blocks", "blocks_heads", "models")  # These keep their figures from other GPUs.
PAIRED = ("models",)  # A speed-up is the median of the rounds' own, so the times do not give it.
PEERS = ("quack", "liger")
BASELINES = (
    "unfused",
    "compiled",
    "eager",
    "pytorch",
    "cublas",
    "cudnn",
    "flash",
    "flex",
    "triton",
    *PEERS,
)
DIGITS = {"speedup": 2, "of_floor": 2, "tflops": 0}
DIGITS |= {"our_saved": 2, "their_saved": 2, "our_peak": 0, "their_peak": 0}
DIGITS |= dict.fromkeys(("norms_speedup", "memory", "error"), 2)
DIGITS |= dict.fromkeys(("our_loss", "their_loss", "other_loss"), 3)
# The page's words for the columns, and for the parts of a case's name.
WORDS: dict[str, str] = json.loads(RESULTS.with_name("words.json").read_text())


def cases_of(report: dict[str, Any]) -> Cases:
    """The figures in a --json file, with unfused times added and with memory in MiB."""
    cases: Cases = report["cases"]
    for row in cases.values():
        if "matmul" in row:
            row["unfused"] = row["speedup"] * row["freenorm"]
        if "vs_triton" in row and "floor" in row:  # With 128 keys, Triton runs without the norms.
            row["triton_alone"] = row.pop("triton")
    for figure in ("saved", "peak"):
        for name, row in report.get(f"{figure}_bytes", {}).items():
            cases.setdefault(name, {})[f"our_{figure}"] = row["freenorm"] / 2**20
            cases[name][f"their_{figure}"] = row["compiled"] / 2**20
    return cases


def add(results: Results, report: dict[str, Any], page: str) -> None:
    """Each case replaces its own earlier figures. Only what the page shows is kept."""
    version = ".".join(report["torch"].split(".")[:2])
    setup = f"{report['gpu']}, CUDA {report['cuda']}, PyTorch {version}, {report['dtype']}"
    shown = {s: marker[4].split() for marker in MARKED.finditer(page) for s in marker[2].split()}
    for name, row in cases_of(report).items():
        if columns := shown.get(suite := name.split("/")[0]):
            for other in results.keys() - {setup}:
                if suite not in ON_EACH_GPU or other.startswith(f"{report['gpu']},"):
                    results[other].pop(name, None)
            keys = [key for key in columns if key in row and (key != "speedup" or suite in PAIRED)]
            kept = {key: round(row[key], DIGITS.get(key, 1)) for key in keys}
            results.setdefault(setup, {})[name] = kept


def _place(name: str, by: str) -> tuple[str, str]:
    """The label of a case's row, and the heading of its side of the table."""
    suite, *parts = re.split("[/+]", name)
    side = "Step" if "train" in suite else "Backward" if "backward" in suite else "Forward"
    if by == "norm":
        side = WORDS[parts.pop(parts.index("rms" if "rms" in parts else "layer"))]
    if by == "nothing" and suite in WORDS:  # Such suites share a table, and have equal shapes.
        parts.insert(0, suite)
    label = ", ".join(WORDS.get(part, part) for part in parts)
    return re.sub(r"(?<=\d)x(?=\d)", " x ", label), "" if by == "nothing" else side


def _cell(row: dict[str, float], key: str) -> str:
    if key == "speedup" and (baselines := [row[name] for name in BASELINES if name in row]):
        return f"**{row.get(key, min(baselines) / row['freenorm']):.2f}**"
    value = row.get(key, "")
    return f"{value:.{DIGITS.get(key, 1)}f}" if isinstance(value, float) else str(value)


def _table(setup: str, cases: Cases, by: str, keys: list[str]) -> str:
    places = {_place(name, by): row for name, row in cases.items()}
    columns, header = [], ["Case"]
    for side in dict.fromkeys(side for _, side in places):
        rows = [row for place, row in places.items() if place[1] == side]
        for index, key in enumerate(key for key in keys if any(_cell(row, key) for row in rows)):
            columns.append((side, key))
            header.append((f"{side}: " if side and index == 0 else "") + WORDS.get(key, key))
    lines = [header, ["---"] + ["--:"] * len(columns)]
    for label in dict.fromkeys(label for label, _ in places):
        lines.append([label, *(_cell(places.get((label, side), {}), key) for side, key in columns)])
    suites = " ".join(dict.fromkeys(name.split("/")[0] for name in cases))
    programs = [f"benchmarks/{name}.py" for name in PROGRAMS if suites.startswith(name)]
    command = programs[0] if programs else f"-m freenorm bench {suites}"
    body = "".join(f"| {' | '.join(line)} |\n" for line in lines)
    return f"{body}\n{setup}: `python {command}` "


def with_tables(page: str, results: Results) -> str:
    """Cases of different setups are not comparable, so each setup has a table of its own."""

    def fill(marker: re.Match[str]) -> str:
        suites, tables = marker[2].split(), []
        for setup, cases in results.items():
            members = {n: cases[n] for suite in suites for n in cases if n.startswith(f"{suite}/")}
            tables += [_table(setup, members, marker[3], marker[4].split())] if members else []
        return marker[1] + "\n\n".join(tables).replace(" \n", "\n")

    return MARKED.sub(fill, page)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, metavar="JSON", help="written by --json")
    page, results = PAGE.read_text(), json.loads(RESULTS.read_text())
    for path in parser.parse_args().files:
        try:
            add(results, json.loads(path.read_bytes()), page)
        except (OSError, AttributeError, LookupError, TypeError, ValueError) as error:
            sys.exit(f"write_tables: cannot use {path} ({type(error).__name__}: {error})")
    PAGE.write_text(with_tables(page, results))
    # One line for each case keeps the file short, and its changes readable.
    text = json.dumps({setup: cases for setup, cases in results.items() if cases})
    RESULTS.write_text(re.sub(r' ?("[^"]+": \{)', r"\n\1", text) + "\n")


if __name__ == "__main__":
    main()
