"""scripts/sanitize.py, with a stand-in for the sanitizer, and the reach of its workload."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

from support import kernel_tour
from support.paths import kernels_run

ROOT = Path(__file__).parents[3]
CLEAN = "========= COMPUTE-SANITIZER\ndecode\n========= ERROR SUMMARY: 0 errors"
OVERRUN = """\
========= Invalid __global__ write of size 16 bytes
=========     at void freenorm::detail::<unnamed>::fold_kernel<(bool)1>(FoldParams)+0x1a0{line}
=========     by thread ({thread},0,0) in block (0,0,0)
=========     and is 1 bytes after the nearest allocation at 0x7f0000 of size 512 bytes
========= \n"""
RACE = """\
========= COMPUTE-SANITIZER
========= Warning: Race reported between Write access at freenorm::send(int)+0x70 in ring.cuh:4
=========     and Read access at freenorm::receive(int)+0x90 in ring.cuh:9 [508 hazards]
========= \n========= RACECHECK SUMMARY: 1 hazard displayed (0 errors, 1 warning)"""

LISTED = """\
{step}
========= Error: Race reported between Write access at freenorm::ColumnVector<(int)64>::set(int, float)+0x10 in column_vector.cuh:16
=========     and Read access at freenorm::ColumnVector<(int)64>::read(int) const+0x20 in column_vector.cuh:57 [24 hazards]
{more}========= \n========= RACECHECK SUMMARY: {count} hazard displayed (1 error, 0 warnings)"""  # noqa: E501
ANOTHER_READ = (
    "=========     and Read access at freenorm::peek(int)+0x90 in ring.cuh:9 [5 hazards]\n"
)


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    spec = importlib.util.spec_from_file_location("sanitize", ROOT / "scripts/sanitize.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def sanitize(script, monkeypatch, tmp_path, capsys):
    """Returns the exit status and the summary, given what the sanitizer prints and then does."""

    def sanitize(log, ending="exit 0", timeout=60, reason=None, flags=()):
        (tmp_path / "output").write_text(log)
        stand_in = tmp_path / "sanitizer"
        stand_in.write_text(f"#!/bin/sh\ncat '{tmp_path}/output'\n{ending}\n")
        stand_in.chmod(0o755)
        monkeypatch.setattr(script, "find_sanitizer", lambda: str(stand_in))
        monkeypatch.setattr(script, "why_no_kernels", lambda: reason)
        monkeypatch.setattr(sys, "argv", ["", f"--logs={tmp_path}", f"--timeout={timeout}", *flags])
        return script.main(), capsys.readouterr().out

    return sanitize


def test_three_clean_runs_pass(sanitize):
    status, summary = sanitize(CLEAN)
    assert (status, summary.count(": clean")) == (0, 3)


@pytest.mark.parametrize(("line", "place"), [("", "+0x1a0"), (" in fold.cu:12", "fold.cu:12")])
def test_reports_are_counted_by_kernel_and_place(sanitize, line, place):
    log = "".join(OVERRUN.format(line=line, thread=thread) for thread in range(2))
    status, summary = sanitize(log + "========= ERROR SUMMARY: 2 errors", "exit 1")
    assert status == 1
    kind = "Invalid __global__ write of size 16 bytes"
    assert f"2 {kind}, in no step\n      fold_kernel<1> at {place}\n" in summary


def test_a_warning_fails_and_names_both_sides_of_a_race(sanitize):
    status, summary = sanitize(RACE)
    assert status == 1
    assert "send at ring.cuh:4\n      receive at ring.cuh:9\n" in summary


def test_a_race_that_is_listed_as_false_passes(sanitize):
    status, summary = sanitize(LISTED.format(step="long_cluster", more="", count=1))
    assert status == 0
    assert "of which 1 are listed as false" in summary


@pytest.mark.parametrize(
    ("step", "more", "count", "words"),
    [
        ("short_global", "", 1, "in short_global"),
        ("long_cluster", ANOTHER_READ, 1, "column_vector.cuh:16\n      peek at ring.cuh:9\n"),
        ("long_cluster", "", 2, "FAILED"),
    ],
    ids=["in_another_kernel", "with_another_access", "beside_an_unprinted_one"],
)
def test_a_listed_race_hides_no_other(sanitize, step, more, count, words):
    status, summary = sanitize(LISTED.format(step=step, more=more, count=count))
    assert status == 1
    assert words in summary


def test_each_false_report_names_code_and_steps_that_exist(script):
    paths = list((ROOT / "src").rglob("*.*"))
    known = " ".join(f"{path.name} {path.read_text()}" for path in paths)
    for entry in script.FALSE_REPORTS:
        assert any(re.match(entry.steps, step) for step in kernel_tour.steps("cpu")), entry
        names = set(re.findall(r"[A-Za-z_]\w{4,}", f"{entry.one} {entry.other}"))
        foreign = {"__cuda_atomic_store", "__cuda_atomic_load"}
        assert not [name for name in names - foreign if name not in known], entry


@pytest.mark.parametrize(
    ("log", "ending", "timeout", "words"),
    [
        (CLEAN, "exit 1", 60, "exit status 1"),
        ("", "exit 0", 60, "no totals"),
        (CLEAN, "sleep 60", 0.2, "timed out"),
    ],
)
def test_a_run_that_does_not_finish_fails(sanitize, log, ending, timeout, words):
    status, summary = sanitize(log, ending, timeout)
    assert status == 1
    assert words in summary


def test_it_says_what_is_missing(script, sanitize, monkeypatch, capsys):
    assert sanitize(CLEAN, reason="no GPU") == (2, "Nothing was checked: no GPU.\n")
    monkeypatch.setattr(script, "find_sanitizer", lambda: None)
    assert script.main() == 2
    assert "compute-sanitizer is not on PATH" in capsys.readouterr().out


def test_one_step_can_run_alone(sanitize, tmp_path, capsys):
    sanitize(CLEAN, 'echo "$@"', flags=["--tool=racecheck", "--step=odd_norm"])
    assert (tmp_path / "racecheck.log").read_text().endswith("kernel_tour.py odd_norm\n")
    kernel_tour.main(["odd_norm"], "cpu")
    assert capsys.readouterr().out == "odd_norm\n"
    with pytest.raises(SystemExit, match="'odd'; expected one of one_tile, cluster"):
        kernel_tour.main(["odd"], "cpu")


def kernel_families():
    """The name of each kernel in the sources, and of each of the GEMM's epilogues."""
    sources = "".join(path.read_text() for path in (ROOT / "src").rglob("*.cu*"))
    kernels = re.findall(r"__global__[^;]*?\bvoid\s+(\w+)\(", sources)
    return {*kernels, *re.findall(r"class (\w+) : EpilogueDefaults", sources)}


@pytest.mark.hopper
def test_the_workload_launches_every_family_of_kernels():
    families = kernel_families()
    assert {"gemm_kernel", "decode_kernel", "PostNorm"} <= families
    kernels = kernels_run(lambda: [step() for step in kernel_tour.steps("cuda").values()])
    ours = " ".join(kernel for kernel in kernels if "freenorm" in kernel)
    assert not {family for family in families if family not in ours}
