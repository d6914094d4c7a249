"""Runs compute-sanitizer's tools, side by side, over every family of freenorm's kernels.

Exits with 0 if all are clean, 1 if any reports or fails to finish, and 2 if none can run here. The
races in false_reports.py do not count.
"""

import argparse
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from false_reports import FALSE_REPORTS

ROOT = Path(__file__).resolve().parents[1]
WORKLOAD = ROOT / "tests/python/support/kernel_tour.py"
TOOLS = ("memcheck", "racecheck", "synccheck")
CANNOT_RUN = 2
MOST_REPORTS = 2000

PREFIX = "========="
# As in "at void kernel<Element>(Params)+0x1a0 in file.cuh:12". Older versions put the offset first.
SITE = re.compile(
    r"\bat (?:0x\w+ in )?(?P<function>.*?)(?P<offset>\+0x\w+)?(?: in (?P<line>\S+:\d+))?$"
)
TOTALS = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (?P<text>(?P<count>\d+) .*)")


def find_sanitizer() -> str | None:
    homes = [os.environ.get("CUDA_HOME"), "/usr/local/cuda"]
    folders = [os.environ.get("PATH", ""), *(f"{home}/bin" for home in homes if home)]
    return shutil.which("compute-sanitizer", path=os.pathsep.join(folders))


def why_no_kernels() -> str | None:
    import torch

    from freenorm._ops import library

    if not torch.cuda.is_available():
        return "PyTorch finds no GPU"
    if torch.cuda.get_device_capability()[0] != 9:
        return "the fused kernels need a Hopper GPU"
    return library.LOAD_FAILURE


def short_name(function: str) -> str:
    """Without namespaces and parameters. A GEMM's epilogue is among its template arguments."""
    name = re.sub(
        r"^void |\w+::|<unnamed>::|\(anonymous namespace\)::|\((?:int|bool)\)", "", function
    )
    return re.sub(r"\([^()]*\)$", "", name)


def site_in(line: str) -> str | None:
    """The function and the place. It is empty for an access that has neither."""
    match = SITE.search(re.sub(r" ?\[\d+ hazards\]$", "", line))
    if match and (place := match["line"] or match["offset"]):
        return f"{short_name(match['function'])} at {place}"
    return "" if " access at " in line else None


class Report(NamedTuple):
    step: str
    kind: str
    sites: tuple[str, ...]  # In a race, the first access meets each of the others.

    def without_false_races(self) -> "Report | None":
        if "Race reported" not in self.kind:
            return self
        first, *others = self.sites
        real = [
            other
            for other in others
            if not any(each.covers(self.step, (first, other)) for each in FALSE_REPORTS)
        ]
        return self._replace(sites=(first, *real)) if real or not others else None

    def __str__(self) -> str:
        return "\n      ".join([f"{self.kind}, in {self.step}", *dict.fromkeys(self.sites)])


def reports_in(log: str) -> Iterator[Report]:
    """Reports are paragraphs of the sanitizer's lines. The tour prints each step's name first."""
    step, paragraph = "no step", []
    for line in [*log.splitlines(), PREFIX]:
        text = line.removeprefix(PREFIX).strip()
        if not line.startswith(PREFIX):
            step = text if text.isidentifier() else step
        elif text and text != "COMPUTE-SANITIZER":
            paragraph.append(text)
        elif paragraph:
            if sites := tuple(site for site in map(site_in, paragraph) if site is not None):
                yield Report(step, re.sub(r" at .*", "", paragraph[0]), sites)
            paragraph = []


class Run:
    def __init__(self, sanitizer: str, tool: str, arguments: argparse.Namespace) -> None:
        self.tool, self.log = tool, arguments.logs / f"{tool}.log"
        command = [sanitizer, "--tool", tool, "--kernel-name", "kns=freenorm"]
        command += ["--print-limit", str(MOST_REPORTS), "--show-backtrace", "no"]
        paths = filter(None, [str(WORKLOAD.parents[1]), os.environ.get("PYTHONPATH")])
        environment = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
        if tool == "memcheck":
            # PyTorch probes the driver with calls that may fail. Its cache would hide overruns.
            command += ["--report-api-errors", "no"]
            environment["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
        with self.log.open("w") as log:
            self._process = subprocess.Popen(
                [*command, *arguments.options, sys.executable, str(WORKLOAD), *arguments.step],
                env=environment,
                stdout=log,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that the workload can be ended with its sanitizer.
            )

    def stop(self) -> None:
        if self._process.poll() is None:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def finish(self, deadline: float) -> bool:
        """Prints a summary, and returns whether the run was clean."""
        try:
            status = self._process.wait(max(deadline - time.monotonic(), 0))
            outcome = f"exit status {status}"
        except subprocess.TimeoutExpired:
            self.stop()
            status, outcome = None, "timed out"
        log = self.log.read_text(errors="replace")
        found, totals = list(reports_in(log)), TOTALS.search(log)
        reports = Counter(filter(None, map(Report.without_false_races, found)))
        # A report that was not printed, or not understood, cannot be known to be false.
        is_complete = totals is not None and int(totals["count"]) == len(found) < MOST_REPORTS
        is_clean = status == 0 and is_complete and not reports
        counted = totals["text"] if totals else "no totals"
        if false := len(found) - reports.total():
            counted += f", of which {false} are listed as false"
        print(f"{self.tool}: {'clean' if is_clean else 'FAILED'}; {counted}; {outcome}; {self.log}")
        for report, count in reports.most_common():
            print(f"{count:5} {report}")
        if not is_clean and (status is None or not reports or "Traceback" in log):
            print("  The log ends:", *log.splitlines()[-8:], sep="\n    ")
        return is_clean


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tool", action="append", choices=TOOLS, help="by default, all three")
    parser.add_argument(
        "--step", action="append", default=[], help=f"one of {WORKLOAD.name}; by default, all"
    )
    parser.add_argument("--timeout", type=float, default=180, help="in seconds (default: 180)")
    parser.add_argument("--logs", type=Path, default=ROOT / "build/sanitize", help="a folder")
    parser.add_argument("options", nargs="*", help="after --, passed on to compute-sanitizer")
    arguments = parser.parse_args()

    sanitizer = find_sanitizer()
    if sanitizer is None:
        print("Nothing was checked: compute-sanitizer is not on PATH or in the CUDA toolkit.")
        return CANNOT_RUN
    if reason := why_no_kernels():
        print(f"Nothing was checked: {reason}.")
        return CANNOT_RUN

    arguments.logs.mkdir(parents=True, exist_ok=True)
    deadline = time.monotonic() + arguments.timeout
    tools = dict.fromkeys(arguments.tool or TOOLS)
    runs = [Run(sanitizer, tool, arguments) for tool in tools]
    try:
        verdicts = [run.finish(deadline) for run in runs]
    finally:
        for run in runs:
            run.stop()
    return 0 if all(verdicts) else 1


if __name__ == "__main__":
    sys.exit(main())
