"""python -m freenorm, the README's example, and installations that lack something."""

import importlib
import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

import freenorm
from freenorm.__main__ import main
from freenorm._bench import memory, precompile, timing
from freenorm._bench.suites import SUITES
from freenorm._bench.workloads.attention import Gdpa
from freenorm._bench.workloads.rows import RowWorkload
from freenorm._cli import bench
from support.cli import tiny, trace_only
from support.paths import pretend_hopper

PACKAGE = Path(freenorm.__file__).parent


@pytest.fixture
def pretended_gpu(monkeypatch):
    """Runs the benchmark's own code on the CPU, with each way of a case called once."""
    pretend_hopper(monkeypatch)
    trace_only(monkeypatch)

    def compare(ways, sets):
        return {name: 10.0 * len(way(sets[0])) for name, way in ways.items()}

    def run(arguments, real=bench.run):
        with monkeypatch.context() as patch:
            answers = iter([True])  # To the benchmark. PyTorch must learn the truth.
            patch.setattr(torch.cuda, "is_available", partial(next, answers, False))
            real(arguments)

    monkeypatch.setattr(bench, "run", run)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "GPU")
    monkeypatch.setattr(timing, "copy_bytes_per_microsecond", lambda: 4e6)
    monkeypatch.setattr(timing, "compare", compare)
    monkeypatch.setattr(memory, "peak_bytes", lambda step: sum(each.nbytes for each in step()))
    for kind in (RowWorkload, Gdpa):

        def make_inputs(workload, device=None, real=kind.make_inputs):
            return real(tiny(workload), "cpu")

        monkeypatch.setattr(kind, "make_inputs", make_inputs)


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["freenorm", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    return run


def without_gpu(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(folder), "CUDA_VISIBLE_DEVICES": ""}
    line = [sys.executable, "-m", "freenorm", *arguments]
    return subprocess.run(line, env=environment, capture_output=True, text=True, timeout=120)


def test_the_demo_runs_on_the_cpu_without_triton_and_says_so(tmp_path):
    (tmp_path / "triton.py").write_text("raise ModuleNotFoundError(name='triton')")
    output = without_gpu(f"{tmp_path}{os.pathsep}{PACKAGE.parent}", "demo").stdout
    assert "Running on the CPU" in output
    assert "kernel: PyTorch operators" in output
    assert output.count("Microseconds per call") == 3
    assert "\nnorm_linear: " in output
    assert "Microseconds per step" in output
    errors = output.split("gradients of x, weight1, weight2")[1].split("freenorm")[1].split()[:3]
    assert all(0 < float(error) < 0.01 for error in errors)
    attention = output.split("\nflash_norm_attention: ")[1]
    assert "kernel: PyTorch operators" in attention
    assert 0 < float(attention.split("  freenorm ")[1].split()[0]) < 0.01


@pytest.mark.parametrize(
    ("library", "complaint"), [(None, "built without nvcc"), (b"not a library", "did not load")]
)
def test_info_says_what_is_missing(tmp_path, library, complaint):
    shutil.copytree(PACKAGE, tmp_path / "freenorm", ignore=shutil.ignore_patterns("*.so"))
    if library:
        (tmp_path / "freenorm" / "libfreenorm_torch.so").write_bytes(library)
    process = without_gpu(tmp_path, "info")
    assert process.returncode == 0, process.stderr
    assert complaint in process.stdout
    assert "GPU      none" in process.stdout
    assert "attention in bf16 and fp16: PyTorch operators, because" in process.stdout


def test_the_benchmark_refuses_to_run_without_a_gpu():
    assert "needs a GPU" in without_gpu(PACKAGE.parent, "bench", "narrow").stderr


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--shape", "12x0x8"], "is not MxKxN"),
        (["everything"], "is not one of ads, narrow, llm"),
        (["ads", "--residual"], "applies only to --shape"),
        (["--shape", "8x8x8", "--gain"], "--gain applies only to --operation norm_linear"),
        (["--shape", "8x8"], "8x8 is not MxKxN, as linear_norm needs"),
        (["--shape", "8x8x8", "--operation", "norm"], "8x8x8 is not MxN"),
        (["train", "--train"], "--train applies only to --shape"),
        (["--shape", "8x8", "--operation", "norm_backward", "--train"], "--train applies only to"),
        (["--shape", "8x8", "--operation", "gdpa"], "8x8 is not BxLxH, as gdpa needs"),
        (["--shape", "8x8x8", "--operation", "gdpa", "--gain"], "--gain applies only to"),
        (["--shape", "65536x8x8", "--operation", "gdpa"], "has B above 65535"),
        (["attention", "--norm", "rms"], "none of the chosen cases has that norm"),
        (["--workers", "-1"], "--workers is -1"),
        (["--json", "no/such/folder.json"], "--json is no/such/folder.json"),
        (["--chart", "speed.png"], "--chart is speed.png; expected an .svg file"),
        (["attention", "memory", "--chart", "speed.svg"], "--chart needs a case that times"),
    ],
)
def test_the_benchmark_names_a_bad_argument(command, capsys, arguments, complaint):
    with pytest.raises(SystemExit) as stop:
        command("bench", *arguments)
    assert complaint in f"{stop.value} {capsys.readouterr().err}"


def test_ratios_are_taken_against_the_best_baseline():
    times = {"matmul": 100, "norm": 50, "eager": 200, "compiled": 160, "freenorm": 125}
    row = bench.with_ratios(times, memory_floor=110)
    assert (row["speedup"], row["hidden"], row["of_floor"]) == (1.2, 0.5, 0.88)


def test_the_floor_of_attention_is_its_bytes_alone():
    times = {"triton": 150, "eager": 900, "compiled": 400, "freenorm": 200}
    row = bench.with_ratios(times, memory_floor=120)
    assert row == times | {"floor": 120, "speedup": 2, "of_floor": 0.6, "vs_triton": 0.75}


def test_ratios_leave_out_what_was_not_timed():
    step = {"matmul": 90, "eager": 110, "compiled": 120, "freenorm": 100}
    row = bench.with_ratios(step, memory_floor=80, trains=True)
    assert row == step | {"floor": 90, "speedup": 1.1, "of_floor": 0.9, "vs_compiled": 1.2}
    alone = {"eager": 200, "compiled": 150, "freenorm": 100}
    row = bench.with_ratios(alone, memory_floor=80)
    assert row == alone | {"floor": 80, "speedup": 1.5, "of_floor": 0.8}


@pytest.mark.usefixtures("pretended_gpu")
def test_the_benchmark_reports_times_and_memory(command, tmp_path):
    path = tmp_path / "report.json"
    custom = ("--shape", "24x32", "--operation", "norm", "--train")
    suites = ("decode", "back_narrow", "train", "memory")
    output = command("bench", *suites, *custom, "--norm", "rms", "--workers", 0, "--json", path)
    report = json.loads(path.read_text())
    always = {"compiled", "floor", "freenorm", "speedup", "of_floor"}
    for name, others in {
        "decode/rms+gain/1x4096x6144": {"matmul", "norm", "eager", "hidden"},
        "back_narrow/rms/262144x64x64": {"matmul", "norm", "hidden"},
        "train/rms/262144x256x256": {"matmul", "eager", "vs_compiled"},
        "custom/rms/24x32": {"eager", "vs_compiled"},
    }.items():
        assert report["cases"][name].keys() == always | others
    x, weight = 24 * 16 * 2, 32 * 16 * 2
    assert report["saved_bytes"]["memory/norm_linear/rms/16384x1024x1024"]["freenorm"] == x + weight
    assert "memory, mean of 10: vs_compiled" in output


@pytest.mark.usefixtures("pretended_gpu")
def test_the_benchmark_reports_attention_beside_other_suites(command, tmp_path):
    path = tmp_path / "report.json"
    custom = ("--shape", "5x9x3", "--operation", "flash_norm_attention", "--gain")
    suites = ("attention_skew", "decode", "attention_options")
    output = command("bench", *suites, *custom, "--workers", 0, "--json", path)
    cases = json.loads(path.read_text())["cases"]
    assert len(cases) == 2 + 3 + 5 + 2
    alone = {"triton", "floor", "freenorm", "of_floor", "vs_triton"}
    assert cases["attention_options/gdpa/768x1000x4"].keys() == alone
    for name in ("attention_skew/layer/768x64x2+200000", "custom/rms+gain/5x9x3"):
        assert cases[name].keys() == alone | {"eager", "compiled", "speedup"}
    assert "attention_skew, mean of 2: speedup" in output


@pytest.mark.usefixtures("pretended_gpu")
def test_the_benchmark_reports_the_time_and_the_memory_of_training_attention(command, tmp_path):
    path = tmp_path / "report.json"
    custom = ("--shape", "5x9x3", "--operation", "gdpa", "--train")
    suites = ("attention_train_skew", "attention_memory")
    output = command("bench", *suites, *custom, "--workers", 0, "--json", path)
    report = json.loads(path.read_text())
    gradients = 3
    assert report["cases"]["custom/gdpa/5x9x3"]["triton"] == 10 * gradients
    assert "speedup" in report["cases"]["attention_train_skew/layer/768x64x2+200000"]
    name = "attention_memory/flash_norm_attention/layer/768x1000x4"
    q, k, v, _, offsets = SUITES["attention_memory"][0].make_inputs().values()
    inputs = q.nbytes + k.nbytes + v.nbytes
    kept = q.nbytes + 3 * 4 * len(q)
    assert report["saved_bytes"][name]["freenorm"] == inputs + offsets.nbytes + kept
    assert report["peak_bytes"][name]["freenorm"] == inputs
    assert "peak bytes of a step" in output


@pytest.mark.usefixtures("pretended_gpu")
def test_the_benchmark_reports_long_attention_and_survives_a_failing_baseline(command, tmp_path):
    path = tmp_path / "report.json"
    suites = ("attention_long", "attention_long_alone")
    output = command("bench", *suites, "--workers", 0, "--json", path)
    report = json.loads(path.read_text())
    assert len(report["cases"]) == 5 + 2
    for name, baselines in {
        "attention_long/gelu_tanh+jagged/768x1000x256x4": {"triton"},
        "attention_long/silu+causal/32x4096x4096x4": {"triton"},
        "attention_long/softmax/256x512x512x4": {"flash", "flex"},
        "attention_long_alone/softmax/32x4096x4096x4": {"flash", "flex"},
    }.items():
        assert report["cases"][name].keys() == baselines | {"freenorm", "tflops", "speedup"}
    assert len(report["failures"]) == 3  # The CPU has no cuDNN.
    assert "cudnn on gdpa/softmax/32x4096x4096x4 failed, and is left blank" in output
    assert "attention_long, geometric mean of 5: speedup 1.00 (worst 1.00)" in output


@pytest.mark.usefixtures("pretended_gpu")
def test_the_benchmark_reports_mlps_and_draws_what_its_results_would(command, tmp_path):
    path, drawn, redrawn = (tmp_path / name for name in ("report.json", "1.svg", "2.svg"))
    command("bench", "mlp", "mlp_train", "--workers", 0, "--json", path, "--chart", drawn)
    cases = json.loads(path.read_text())["cases"]
    columns = {"matmul", "eager", "compiled", "floor", "freenorm", "speedup", "of_floor"}
    for name in ("layer+gain+gelu/32768x768x3072", "rms+gain+swiglu/16384x2048x8192"):
        assert cases[f"mlp/{name}"].keys() == columns
        assert cases[f"mlp_train/{name}"].keys() == columns | {"vs_compiled"}
    command("chart", path, "--output", redrawn)
    assert drawn.read_bytes() == redrawn.read_bytes()


@pytest.mark.usefixtures("pretended_gpu")
def test_the_results_of_a_run_fill_the_tables_of_the_manual(command, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    writer, path, results = importlib.import_module("write_tables"), tmp_path / "run.json", {}
    command("bench", "decode", "attention_skew", "attention_memory", "--workers", 0, "--json", path)
    writer.add(results, json.loads(path.read_text()), writer.PAGE.read_text())
    page = writer.with_tables(writer.PAGE.read_text(), results)
    assert "| RMSNorm, gain, 16 x 4096 x 6144 | 10.0 | 10.0 | **1.00** | 10.0 |" in page
    assert "| LayerNorm, 768 x 64 x 2, one of 200000 | 10.0 | 10.0 | **1.00** | 10.0 |" in page
    assert "| Case | freenorm saves | Compiled saves | freenorm's peak | Baseline's peak |" in page


def test_a_worker_that_fails_does_not_stop_the_benchmark():
    assert precompile.fill_cache([tiny(SUITES["norm"][0])], workers=2, device="nowhere") == 1


@pytest.mark.hopper
def test_info_and_the_demo_use_the_fused_path(command):
    info = command("info")
    assert "linear layers in bf16 and fp16: fused kernels" in info
    assert "attention in bf16 and fp16: fused kernels" in info
    assert command("demo").count("fused:  yes") == 5


@pytest.mark.gpu
def test_the_benchmark_times_a_shape_of_ones_own(command, tmp_path):
    report = tmp_path / "report.json"
    output = command(
        "bench", "--shape", "4096x256x512", "--norm", "rms", "--residual", "--json", report
    )
    ((name, row),) = json.loads(report.read_text())["cases"].items()
    assert name == "custom/rms+residual/4096x256x512"
    assert f"{row['freenorm']:.1f}" in output


@pytest.mark.gpu
@pytest.mark.parametrize(
    "flags",
    [
        ("--operation", "linear_norm_linear", "--shape", "4096x256x256", "--train"),
        ("--operation", "norm_backward", "--shape", "4096x256"),
    ],
    ids=["train", "norm_backward"],
)
def test_the_benchmark_captures_a_backward_pass(command, flags):
    assert "custom, mean of 1: speedup" in command("bench", *flags, "--norm", "rms")


@pytest.mark.gpu
@pytest.mark.parametrize("train", [(), ("--train",)], ids=["forward", "train"])
def test_the_benchmark_captures_attention_and_its_baselines(command, train):
    flags = ("--operation", "flash_norm_attention", "--shape", "64x1000x2", "--norm", "layer")
    assert "custom, mean of 1: speedup" in command("bench", *flags, *train)
