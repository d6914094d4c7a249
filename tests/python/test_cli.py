"""python -m freenorm, the README's example, and installations that lack something."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import freenorm
from freenorm.__main__ import main
from freenorm._cli import bench

PACKAGE = Path(freenorm.__file__).parent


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
    assert "norm_linear: " in output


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


@pytest.mark.hopper
def test_info_and_the_demo_use_the_fused_path(command):
    assert "fused kernels" in command("info")
    assert command("demo").count("fused:  yes") == 2


@pytest.mark.gpu
def test_the_benchmark_times_a_shape_of_ones_own(command, tmp_path):
    report = tmp_path / "report.json"
    output = command(
        "bench", "--shape", "4096x256x512", "--norm", "rms", "--residual", "--json", report
    )
    ((name, row),) = json.loads(report.read_text())["cases"].items()
    assert name == "custom/rms+residual/4096x256x512"
    assert f"{row['freenorm']:.1f}" in output


def test_the_readme_example_runs(capsys):
    readme = (Path(__file__).parents[2] / "README.md").read_text()
    exec(readme.split("```python\n")[1].split("```")[0], {})
    assert "kernel: " in capsys.readouterr().out
