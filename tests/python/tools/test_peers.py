"""benchmarks/peers.py at a tiny size, with stand-ins for the peers. No test judges a time."""

import importlib
import json
import pickle
import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from freenorm._bench import precompile, timing
from freenorm._bench.report import Report


@pytest.fixture
def peers(monkeypatch):
    """The program, with small cases on the CPU. It compiles nothing, and neither peer loads."""
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    peers = importlib.import_module("peers")
    small = [replace(it, m=8 + index, k=64, n=64) for index, it in enumerate(peers.CASES)]
    monkeypatch.setattr(peers, "CASES", small)
    monkeypatch.setattr(peers, "compiled", lambda way: way)
    monkeypatch.setattr(peers, "measure", partial(peers.measure, device="cpu"))
    monkeypatch.setattr(peers, "Report", partial(report_without_a_gpu, monkeypatch))
    monkeypatch.setattr(timing, "BURST_MICROSECONDS", 1)
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 1)
    for package in ("quack", "liger_kernel"):
        monkeypatch.setitem(sys.modules, package, None)
    return peers


def report_without_a_gpu(monkeypatch, *arguments):
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: True)
        patch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
        return Report(*arguments)


def test_each_case_reaches_the_page_even_with_no_peers(peers, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(sys, "argv", ["peers", "--workers=0", "--json", str(tmp_path / "run.json")])
    peers.main()
    output, run = capsys.readouterr().out, json.loads((tmp_path / "run.json").read_text())
    assert "quack is skipped" in output
    assert "liger is skipped" in output
    assert run["skipped"].keys() == {"quack", "liger"}
    assert list(run["cases"]) == [peers.name_of(case) for case in peers.CASES]
    assert all(set(row) == {"compiled", "freenorm", "speedup"} for row in run["cases"].values())
    writer, results = importlib.import_module("write_tables"), {}
    run["cases"]["peers/swiglu/11x64x64"] = {
        "freenorm": 2.0,
        "compiled": 4.0,
        "quack": 1.0,
        "liger": 3.0,
    }
    writer.add(results, run, writer.PAGE.read_text())
    page = writer.with_tables(writer.PAGE.read_text(), results)
    assert "| SwiGLU, 11 x 64 x 64 | 2.0 | 4.0 | 1.0 | 3.0 | **0.50** |" in page
    assert page.count(" x 64 |") == len(peers.CASES)
    assert "bf16: `python benchmarks/peers.py`" in page


def test_the_workers_can_be_sent_every_configuration(peers, monkeypatch):
    sent = []
    monkeypatch.setattr(precompile, "running", lambda jobs, *_: nullcontext(sent.extend(jobs)))
    with peers.compiling(peers.CASES, workers=2, device="cpu"):
        received = [case for _, case in pickle.loads(pickle.dumps(sent))]
    for case in peers.CASES:
        ways = [peer.ways(case) for peer in peers.make_peers(autotunes=False).values()]
        assert received.count(case) == sum(map(len, [case.compiled_ways(), *ways]))


def test_a_peer_is_timed_at_its_fastest_configuration_that_is_right(peers, monkeypatch):
    case, report = peers.CASES[0], peers.Report("peers")
    slow, fast = partial(case.pytorch), partial(case.pytorch)
    wrong = {
        "scaled": lambda inputs: (1.05 * case.pytorch(inputs)[0],),
        "nan": lambda inputs: (torch.nan * case.pytorch(inputs)[0],),
        "reshaped": lambda inputs: (case.pytorch(inputs)[0][None],),
        "no results": lambda inputs: (),
        "raising": lambda inputs: inputs["absent"],
    }

    def compare(ways, sets, rounds=None):
        assert not set(ways.values()) & set(wrong.values())
        return {name: {fast: 1.0, slow: 3.0}.get(way, 2.0) for name, way in ways.items()}

    monkeypatch.setattr(timing, "compare", compare)
    stand_ins = {
        "quack": SimpleNamespace(ways=lambda case: {"slow": slow, **wrong, "fast": fast}),
        "liger": SimpleNamespace(ways=lambda case: {}),
    }
    row = peers.measure(report, stand_ins, case)
    assert row == {"compiled": 2.0, "freenorm": 2.0, "quack": 1.0, "speedup": 0.5}
    title = f"quack on {peers.name_of(case)}"
    assert report.contents["configurations"] == {title: "fast"}
    assert list(report.contents["failures"]) == [f"{title}, {name}" for name in wrong]


def test_a_wrong_result_of_our_own_ends_the_run(peers, monkeypatch):
    case = peers.CASES[0]
    monkeypatch.setattr(type(case), "ours", lambda self, inputs: (-self.pytorch(inputs)[0],))
    with pytest.raises(ValueError, match="result 0 has an error of 2"):
        peers.measure(peers.Report("peers"), {}, case)
