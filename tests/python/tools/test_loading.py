"""Kernels that cannot run cost one warning, on a machine where they would have run."""

import ctypes
import shutil
import subprocess
import warnings

import pytest
import torch

import freenorm
from freenorm._ops import library, loading

has_kernels = pytest.mark.skipif(bool(library.LOAD_FAILURE), reason=str(library.LOAD_FAILURE))


def load(monkeypatch, driver, torch_cuda="12.8"):
    monkeypatch.setattr(loading, "_driver", lambda: driver)
    monkeypatch.setattr(torch.version, "cuda", torch_cuda)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        return loading.load(), [str(each.message) for each in caught]


@pytest.fixture(params=["missing", "broken"])
def cause(request, monkeypatch, tmp_path):
    monkeypatch.setattr(loading, "LIBRARY", tmp_path / loading.LIBRARY.name)
    if request.param == "missing":
        return "built without nvcc"
    loading.LIBRARY.write_text("not a library")
    return f"did not load: {loading.LIBRARY}"


def test_one_warning_names_the_cause_and_the_cure(monkeypatch, cause):
    failure, (warning,) = load(monkeypatch, (13, 0))
    assert cause in failure
    assert warning.startswith(failure)
    assert "wheel for CUDA 12" in warning


@pytest.mark.parametrize(("driver", "torch_cuda"), [(None, "12.8"), ((13, 0), None)], ids=str)
def test_there_is_no_warning_where_pytorch_has_no_gpu(monkeypatch, cause, driver, torch_cuda):
    failure, given = load(monkeypatch, driver, torch_cuda)
    assert cause in failure
    assert not given


@has_kernels
@pytest.mark.parametrize("newer", [0, 1])
def test_any_driver_of_the_toolkits_major_version_or_later_will_do(monkeypatch, newer):
    assert load(monkeypatch, (loading.built_with()[0] + newer, 0)) == (None, [])


@has_kernels
def test_an_old_driver_leaves_every_call_to_pytorch(monkeypatch):
    major = loading.built_with()[0]
    failure, (warning,) = load(monkeypatch, (major - 1, 8))
    assert f"need a driver for CUDA {major}, and this one is for CUDA {major - 1}.8" in warning
    monkeypatch.setattr(library, "LOAD_FAILURE", failure)
    with torch._subclasses.FakeTensorMode():
        x = torch.empty(256, 256, dtype=torch.bfloat16, device="cuda")
        plan = freenorm.explain(freenorm.linear_norm, x, x, norm="rms")
    assert (plan.kernel, plan.reason) == ("PyTorch operators", failure)


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
@pytest.mark.parametrize(("version", "release"), [(12080, (12, 8)), (0, None)])
def test_the_drivers_version_is_read(monkeypatch, tmp_path, version, release):
    source = f"int cuDriverGetVersion(int* version) {{ *version = {version}; return 0; }}"
    driver = tmp_path / "driver.so"
    subprocess.run(["cc", "-shared", "-xc", "-", "-o", driver], input=source, text=True, check=True)
    opened = ctypes.CDLL(driver)
    monkeypatch.setattr(ctypes, "CDLL", {"libcuda.so.1": opened}.get)
    assert loading._driver() == release
