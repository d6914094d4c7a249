"""python -m freenorm, the README's example, and installations that lack something."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

import freenorm
from freenorm.__main__ import main
from freenorm._cli import bench, memory, precompile, timing
from freenorm._cli.suites import OPERATIONS, SUITES
from freenorm._cli.workload import Workload

PACKAGE = Path(freenorm.__file__).parent
# Rounding flips a few of relu's signs, and each changes the gradients by a whole term.
TOLERANCE = {None: 0.02, "gelu": 0.02, "relu": 0.1}


def tiny(workload):
    return replace(workload, m=24, k=16 if workload.has_gemm else 32, n=32)


def variants():
    """Every kind of workload that a suite or the flags can ask for."""
    by_flags = [
        operation(norm, 1, 1, 1, extras, trains=trains)
        for operation in OPERATIONS.values()
        for norm in ("rms", "layer")
        for extras in (False, True)
        for trains in ([False] if operation.is_backward else [False, True])
    ]
    in_suites = [workload for suite in SUITES.values() for workload in suite]
    return list(dict.fromkeys(map(tiny, by_flags + in_suites)))


def describe(workload):
    return f"{workload.operation}{'.train' * workload.trains}/{workload}"


@pytest.fixture
def traced_only(monkeypatch):
    """Inductor's decompositions and its choice of what to save, without its slow C++ compiler."""
    real = torch.compile

    def compile_quickly(function, options, **others):
        return real(function, backend="aot_eager_decomp_partition", **others)

    monkeypatch.setattr(torch, "compile", compile_quickly)
    torch.compiler.reset()


@pytest.fixture
def native_rms_backward():
    """PyTorch has this kernel only for GPUs, so its own decomposition stands in."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        name = "_fused_rms_norm_backward"
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
            library.impl(name, getattr(torch._decomp.decompositions, name), "CPU")
        yield


@pytest.fixture
def pretended_gpu(monkeypatch, traced_only, through_the_operators):
    """Runs the benchmark's own code on the CPU, with each way of a case called once."""
    make_inputs = Workload.make_inputs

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
    monkeypatch.setattr(Workload, "make_inputs", lambda it, _=None: make_inputs(tiny(it), "cpu"))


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


def test_the_demo_runs_on_the_cpu_and_says_so():
    output = without_gpu(PACKAGE.parent, "demo").stdout
    assert "Running on the CPU" in output
    assert "kernel: PyTorch operators" in output
    assert output.count("Microseconds per call") == 2
    assert "\nnorm_linear: " in output
    assert "Microseconds per step" in output
    errors = output.split("gradients of x, weight1, weight2")[1].split("freenorm")[1].split()[:3]
    assert all(0 < float(error) < 0.01 for error in errors)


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
        (["--workers", "-1"], "--workers is -1"),
        (["--json", "no/such/folder.json"], "--json is no/such/folder.json"),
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


def test_ratios_leave_out_what_was_not_timed():
    step = {"matmul": 90, "eager": 110, "compiled": 120, "freenorm": 100}
    row = bench.with_ratios(step, memory_floor=80, trains=True)
    assert row == step | {"floor": 90, "speedup": 1.1, "of_floor": 0.9, "vs_compiled": 1.2}
    alone = {"eager": 200, "compiled": 150, "freenorm": 100}
    row = bench.with_ratios(alone, memory_floor=80)
    assert row == alone | {"floor": 80, "speedup": 1.5, "of_floor": 0.8}


@pytest.mark.parametrize(
    ("suite", "passes"),
    [("narrow", 2), ("back_narrow", 3), ("train", 13), ("norm", 2), ("norm_backward", 3)],
)
def test_the_floor_counts_passes_over_the_rows(suite, passes):
    for workload in SUITES[suite]:
        rows = 2 * workload.m * workload.n
        assert workload.least_bytes == pytest.approx(passes * rows, rel=0.01)


@pytest.mark.usefixtures("traced_only", "through_the_operators", "native_rms_backward")
@pytest.mark.parametrize("workload", variants(), ids=describe)
def test_the_ways_of_running_a_workload_agree(workload):
    # On the CPU, PyTorch's backward kernel takes no fp32 statistics with bf16 parameters.
    if workload.operation == "norm_backward" and workload.norm == "layer":
        workload = replace(workload, dtype=torch.float32)
    inputs = workload.make_inputs("cpu")
    ways = workload.eager_ways() | workload.compiled_ways()
    results = {name: way(inputs) for name, way in ways.items()}
    for baseline in results.keys() & {"eager", "compiled"}:
        for ours, theirs in zip(results["freenorm"], results[baseline], strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert (ours - theirs).norm() < TOLERANCE[workload.activation] * theirs.norm()


def test_saved_bytes_count_each_storage_once_and_in_full():
    def forward(inputs):
        return (inputs["x"][:1] * inputs["x"][1:2],)

    assert memory.saved_bytes(forward, {"x": torch.ones(8, 4)}) == 8 * 4 * 4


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


def test_a_worker_that_fails_does_not_stop_the_benchmark():
    assert precompile.fill_cache([tiny(SUITES["norm"][0])], workers=2, device="nowhere") == 1


@pytest.mark.hopper
def test_info_and_the_demo_use_the_fused_path(command):
    assert "fused kernels" in command("info")
    assert command("demo").count("fused:  yes") == 4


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


def test_the_readme_example_runs(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(readme.split("```python\n")[1].split("```")[0], {})
    assert "kernel: " in capsys.readouterr().out
