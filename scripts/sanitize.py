"""Runs compute-sanitizer's tools, side by side, over every family of freenorm's kernels.

Exits with 0 if all are clean, 1 if any reports or fails to finish, and 2 if none can run here.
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
from collections.abc import Sequence
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
WORKLOAD = ROOT / "tests/python/support/kernel_tour.py"
TOOLS = ("memcheck", "racecheck", "synccheck")
CANNOT_RUN = 2

PREFIX = "========="
# As in "at void kernel<Element>(Params)+0x1a0 in file.cuh:12". Older versions put the offset first.
SITE = re.compile(
    r"\bat (?:0x\w+ in )?(?P<function>.*?)(?P<offset>\+0x\w+)?(?: in (?P<line>\S+:\d+))?$"
)
TOTALS = re.compile(r"(?:ERROR|RACECHECK) SUMMARY: (.*)")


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


def describe(report: Sequence[str]) -> str | None:
    """Its kind and its sites in the kernels, or None if it names no site."""
    sites = []
    for line in report:
        if match := SITE.search(re.sub(r" \[\d+ hazards\]$", "", line)):
            place = match["line"] or match["offset"]
            if place:
                sites.append(f"{short_name(match['function'])} at {place}")
    kind = re.sub(r" at .*", "", report[0])
    return "\n      ".join([kind, *dict.fromkeys(sites)]) if sites else None


def count_reports(log: str) -> Counter[str]:
    """Reports are paragraphs of the lines that the sanitizer marks as its own."""
    lines = [
        line.removeprefix(PREFIX).strip() for line in log.splitlines() if line.startswith(PREFIX)
    ]
    text = "\n".join(line for line in lines if line != "COMPUTE-SANITIZER")
    found = (describe(report.splitlines()) for report in text.split("\n\n") if report.strip())
    return Counter(report for report in found if report)


class Run:
    def __init__(self, sanitizer: str, tool: str, arguments: argparse.Namespace) -> None:
        self.tool, self.log = tool, arguments.logs / f"{tool}.log"
        command = [sanitizer, "--tool", tool, "--kernel-name", "kns=freenorm"]
        command += ["--error-exitcode", "1", "--print-limit", "2000", "--show-backtrace", "no"]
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
        reports, totals = count_reports(log), TOTALS.search(log)
        is_clean = status == 0 and totals is not None and not reports
        counted = totals[1] if totals else "no totals"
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
