"""The programs in benchmarks/, at a tiny size. No test judges a time."""

import importlib
import json
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from freenorm import _plan
from freenorm._bench import memory, timing
from freenorm._bench.suites import SUITES
from freenorm._bench.workloads.gemm import NormLinear

pytest_plugins = ["support.compile_fixtures"]

# For a few recipes, how many norms and attentions the backend fuses, and how many it leaves.
RECIPES = {"bert_amp_dropout_pad": (5, 2), "dit_amp": (6, 1), "nanogpt_amp": (6, 1)}


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    monkeypatch.setattr(timing, "BURST_MICROSECONDS", 1)
    return importlib.import_module


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_is_compared_with_torch_compile(program, name, graphs):
    pytest.importorskip("transformers")
    comparison = program("models").Comparison(program("recipes").RECIPES[name](True))
    assert (comparison.row["fused"], comparison.row["left"]) == RECIPES[name]
    comparison.check()
    assert 0.3 < comparison.row.get("error", 1) < 1.5
    assert ("error" in comparison.row) == ("dropout" not in name)


def test_every_recipe_runs(program):
    pytest.importorskip("peft")
    pytest.importorskip("timm")
    for name, recipe in program("recipes").RECIPES.items():
        if "ddp" not in name:
            case = recipe(True)
            assert case.run(case.model).isfinite().all()


def test_the_losses_of_both_backends_fall_together(program, graphs):
    pytest.importorskip("transformers")
    losses = program("losses")
    sizes = losses.Sizes(steps=12, batch=2, length=16, width=64, layers=1)
    ours, theirs = (losses.train(each, 0, sizes, "cpu") for each in ("freenorm", "inductor"))
    assert ours[-1] < ours[0]
    assert ours == pytest.approx(theirs, rel=0.02)


def test_sdpa_is_timed_beside_a_call_with_the_same_results(program, monkeypatch):
    def compare(candidates, sets):
        theirs, ours = (call(sets[0]) for call in candidates.values())
        torch.testing.assert_close(ours, theirs, rtol=0.05, atol=0.05)
        return dict(zip(candidates, [3, 2], strict=True))

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 1)
    sdpa = program("sdpa")
    for case in sdpa.CASES:
        tiny = case._replace(batch=2, queries=8, keys=8, dropout=0.0)
        assert [sdpa.measure(tiny, trains)["speedup"] for trains in (False, True)] == [1.5, 1.5]


def test_the_portable_path_is_compared_with_the_faster_baseline(program, monkeypatch):
    def compare(candidates, sets):
        assert _plan.path_of(_plan.request) == "unfused"
        return {name: {"freenorm": 2, "eager": 5}.get(name, 3) for name in candidates}

    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(timing, "input_sets", lambda make: [{}])
    monkeypatch.setattr(memory, "peak_bytes", lambda way: 7)
    portable = program("portable")
    for workload in portable.WORKLOADS:
        row = portable.measure(workload, "cpu")
        assert row == {"pytorch": 3, "freenorm": 2, "memory": 1, "speedup": 1.5}
    assert len(set(map(portable._name, portable.WORKLOADS))) == len(portable.WORKLOADS)


def test_an_unknown_model_is_refused(program, capsys):
    with pytest.raises(SystemExit):
        program("models").main(["resnet"])
    assert "'resnet'; expected one of gpt2_amp_dropout, bert" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["bert", "gpt2", "vit", "dit", "qwen3", "gemma3", "llama"])
def test_a_layer_is_one_graph_with_the_same_results_on_both_sides(
    program, monkeypatch, name, fresh_dynamo
):
    blocks = program("blocks")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    monkeypatch.setattr(memory, "peak_bytes", lambda step: len(step()) << 20)
    monkeypatch.setattr(
        timing, "compare", lambda steps, sets: dict(zip(steps, [3, 2], strict=True))
    )
    row = blocks.measure(
        replace(blocks.DESIGNS[name], batch=2, tokens=8, width=64, hidden=96), "cpu"
    )
    assert row["speedup"] == 1.5
    assert row["their_peak"] == row["our_peak"] > 4


def test_a_projection_with_heads_is_timed_beside_the_bare_gemm(program, monkeypatch):
    def time_by_results(candidates, sets):
        return {name: len(call(sets[0])) for name, call in candidates.items()}

    monkeypatch.setattr(timing, "compare", time_by_results)
    monkeypatch.setattr(timing, "MAX_INPUT_SETS", 1)
    row = program("blocks").measure_heads(128, tokens=1, device="cpu")
    assert row == {"cublas": 8, "freenorm": 3, "speedup": 8 / 3}


def test_a_layer_that_differs_is_not_timed(program, monkeypatch):
    blocks = program("blocks")
    ours = blocks.with_freenorm
    monkeypatch.setattr(blocks, "with_freenorm", lambda *given: [1.1 * it for it in ours(*given)])
    with pytest.raises(ValueError, match="result 0 differs from PyTorch's"):
        blocks.measure(replace(blocks.DESIGNS["vit"], batch=2, tokens=8, width=64), "cpu")


@pytest.mark.gpu
def test_a_call_is_timed_alone_and_beside_a_neighbour(program):
    pytest.importorskip("cupy")
    neighbours = program("neighbours")
    spin, starts = neighbours.spinning_neighbour(), []
    row = neighbours.measure(NormLinear("rms", 4096, 256, 256), lambda: starts.append(spin()))
    assert len(starts) == 2 * neighbours.ROUNDS
    assert row.keys() == neighbours.TABLE.formats.keys()
    assert min(row.values()) > 0


def test_each_module_is_timed_beside_calls_that_give_its_result(program, device):
    host_cost = program("host_cost")
    x = torch.randn(2, 4, host_cost.WIDTH, device=device)
    for case, other in zip(host_cost.cases(), host_cost.cases(), strict=True):
        assert not set(case.module.parameters()) & set(other.module.parameters())
        for trains in (False, True):
            row = host_cost.measure([case, other], trains, x)
            assert row["vs_pytorch"] == row["pytorch"] / row["freenorm"]
        ours = case.call or case.module
        torch.testing.assert_close(ours(x), case.pytorch(x), rtol=1e-3, atol=1e-3)


@pytest.fixture
def run(program, monkeypatch, capsys):
    """Runs a program's main() as if there were a GPU, and gives what it printed."""
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")

    def run(name, *arguments):
        main = program(name).main
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_available", partial(next, iter([True]), False))
            main()
        return capsys.readouterr().out

    return run


@pytest.fixture
def writer(program, monkeypatch, tmp_path):
    """The writer of the tables, working on copies of the page and the results."""
    writer = program("write_tables")
    for name in ("PAGE", "RESULTS"):
        copy = tmp_path / getattr(writer, name).name
        copy.write_text(getattr(writer, name).read_text())
        monkeypatch.setattr(writer, name, copy)
    return writer


def test_the_page_is_what_the_checked_in_results_give(run, writer):
    before = writer.PAGE.read_text(), writer.RESULTS.read_text()
    writer.PAGE.write_text(writer.with_tables(before[0], {}))
    assert "**1." not in writer.PAGE.read_text()
    run("write_tables")
    assert (writer.PAGE.read_text(), writer.RESULTS.read_text()) == before


def test_every_suite_has_a_table(writer):
    markers = writer.MARKED.finditer(writer.PAGE.read_text())
    assert {suite for marker in markers for suite in marker[2].split()} >= SUITES.keys()


def test_a_partial_run_replaces_only_its_own_cases(run, writer, tmp_path):
    def add(gpu, cases):
        versions = {"gpu": gpu, "cuda": "1.0", "torch": "2.3.4+cu10", "dtype": "bf16"}
        (tmp_path / "run.json").write_text(json.dumps(versions | {"cases": cases}))
        run("write_tables", tmp_path / "run.json")
        return writer.PAGE.read_text()

    writer.RESULTS.write_text("{}")
    first, second = "narrow/rms/8x8x8", "narrow/rms/9x9x9"
    row = {"freenorm": 10.04, "matmul": 9.0, "speedup": 2.0}
    before = add("One", {first: row, second: row, "custom/rms/7x7x7": row})
    assert "7 x 7 x 7" not in before
    assert "One, CUDA 1.0, PyTorch 2.3, bf16: `python -m freenorm bench narrow`" in before
    old, new = "| 8 x 8 x 8 | 10.0 | 20.1 | **2.01** |", "| 8 x 8 x 8 | 5.0 | 10.0 | **2.00** |"
    assert old in before
    assert add("One", {first: row | {"freenorm": 5.0}}) == before.replace(old, new)
    page = add("Two", {first: row})
    assert new not in page
    assert page.index("9 x 9 x 9") < page.index("One, CUDA") < page.index(old) < page.index("Two, ")
    add("One", {"blocks/layer_one": row})
    assert add("Two", {"blocks/layer_one": row}).count("| layer_one |") == 2


@pytest.mark.parametrize("contents", ["", "[]", '{"cases": {}}'])
def test_the_writer_names_a_file_that_holds_no_results(run, writer, tmp_path, contents):
    (tmp_path / "bad.json").write_text(contents)
    with pytest.raises(SystemExit, match=r"cannot use .*bad\.json"):
        run("write_tables", tmp_path / "bad.json")


@pytest.mark.parametrize(("power", "is_linear"), [(1, True), (2, False)])
def test_growth_is_measured_on_ten_times_the_rows(program, monkeypatch, power, is_linear):
    growth = program("growth")

    def time_by_rows(candidates, sets, rounds):
        return {name: len(call(sets[0])[0]) for name, call in candidates.items()}

    monkeypatch.setattr(timing, "compare", time_by_rows)
    monkeypatch.setattr(memory, "peak_bytes", lambda call: len(call()[0]) ** power)
    for _, workload, path in growth.cases():
        is_matrix = hasattr(workload, "m")
        small = {"m": 2, "k": 64, "n": 64} if is_matrix else {"batch": 1, "max_length": 1}
        row = growth.measure(replace(workload, **small), path, "cpu")
        assert (row["time_growth"], row["peak_growth"]) == (10, 10**power)
        assert growth.is_linear(row) == is_linear
