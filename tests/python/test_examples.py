"""The programs in examples/, at a tiny size."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples")
    return importlib.import_module


def test_the_recommender_trains_alike_fused_and_unfused(example, device, tmp_path, capsys):
    plot = tmp_path / "losses.svg"
    arguments = ["--steps", "4", "--device", device, "--plot", str(plot)]
    curves = example("recommendation").main(arguments)
    tolerance = 0.1 if device == "cuda" else 1e-3  # There, it runs in bf16.
    assert curves["fused"] == pytest.approx(curves["unfused"], rel=tolerance)
    lines = ElementTree.parse(plot).findall("{*}polyline")
    assert [len(line.get("points").split()) for line in lines] == [4, 4]
    assert capsys.readouterr().err.count("4/4") == 2
