"""The programs in examples/, at a tiny size."""

import importlib
from pathlib import Path
from xml.etree import ElementTree

import pytest
import torch

from support.backend import pretend_planner, replace_inductor


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "examples")
    return importlib.import_module


def test_the_recommender_trains_alike_fused_and_unfused(example, device, tmp_path, capsys):
    plot = tmp_path / "losses.svg"
    arguments = ["--steps", "4", "--device", device, "--plot", str(plot)]
    curves = example("recommendation").main(arguments)
    tolerance = 0.1 if device == "cuda" else 1e-3  # There, it runs in bf16.
    assert curves["fused"] == pytest.approx(curves["unfused"], rel=tolerance)
    lines = [ElementTree.parse(plot).find(f".//*[@id='{name}']/{{*}}path") for name in curves]
    assert [line.get("d").count("L") for line in lines] == [3, 3]
    assert capsys.readouterr().err.count("4/4") == 2


def test_the_hugging_face_model_trains_with_norms_fused(example, monkeypatch, tmp_path, capsys):
    transformers = pytest.importorskip("transformers")
    config = transformers.GPT2Config(vocab_size=8, n_embd=16, n_layer=1, n_head=2)
    transformers.GPT2LMHeadModel(config).save_pretrained(tmp_path)
    letters = {letter: index for index, letter in enumerate("aeinors")}
    transformers.GPT2Tokenizer(vocab=letters, merges=[]).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    torch.compiler.reset()
    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch):
        losses = example("hugging_face").main(["--model", str(tmp_path), "--length", "8"])
    assert losses[-1] < losses[0]
    assert "fused 3 of 3 norms" in capsys.readouterr().out
