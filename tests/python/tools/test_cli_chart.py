"""python -m freenorm chart."""

import json
import sys
from xml.etree import ElementTree

import pytest

from freenorm.__main__ import main


def row(freenorm, unfused=150):
    return {"matmul": 100, "freenorm": freenorm, "speedup": unfused / freenorm}


def report(cases, gpu="GPU 1", dtype="bf16"):
    return json.dumps({"gpu": gpu, "dtype": dtype, "cases": cases})


ADS = {f"ads/rms/8x8x{n}": row(time) for n, time in enumerate((97, 91, 99, 93))}
TRAIN = {"train/layer/8x8x8": row(104, unfused=123)}
ATTENTION = {"attention/layer/8x8x8": {"triton": 3, "freenorm": 2, "speedup": 2}}


@pytest.fixture
def chart(monkeypatch, tmp_path):
    """From the contents of the files, and any flags, to the chart's texts."""
    monkeypatch.chdir(tmp_path)

    def run(contents, *flags):
        names = [f"{index}.json" for index in range(len(contents))]
        for name, content in zip(names, contents, strict=True):
            (tmp_path / name).write_text(content)
        monkeypatch.setattr(sys, "argv", ["freenorm", "chart", "--output", "a.svg", *names, *flags])
        main()
        return [each.text for each in ElementTree.parse("a.svg").findall(".//{*}text")]

    return run


def shapes(texts):
    return [text.split()[-1] for text in texts if "8x8x" in text]


def test_each_suite_shows_its_median_case_relative_to_the_gemm(chart):
    texts = chart([report(ADS | ATTENTION), report(TRAIN)])
    assert shapes(texts) == ["8x8x0", "8x8x8"]
    assert {"0.97", "1.50", "1.04", "1.23", "linear_norm_linear, training step"} <= set(texts)
    assert "GPU 1, bf16: the median case of each suite" in texts


def test_a_lone_suite_shows_every_case(chart):
    texts = chart([report(ADS | TRAIN)], "--suites", "ads")
    assert len(shapes(texts)) == len(ADS)
    assert "GPU 1, bf16" in texts


def test_every_shape_of_ones_own_is_shown_and_suites_come_as_named(chart):
    custom = {name.replace("ads", "custom"): times for name, times in ADS.items()}
    texts = chart([report(custom | TRAIN)], "--suites", "train", "custom")
    assert shapes(texts) == ["8x8x8", "8x8x0", "8x8x1", "8x8x2", "8x8x3"]


def test_a_later_file_replaces_a_case(chart):
    texts = chart([report(TRAIN), report(dict.fromkeys(TRAIN, row(111)))])
    assert "1.11" in texts
    assert "1.04" not in texts


@pytest.mark.parametrize(
    ("contents", "flags", "complaint"),
    [
        ([], ["absent.json"], "cannot read absent.json"),
        ([report(ADS)[:-9]], [], "0.json is not from bench --json"),
        (["[]"], [], "0.json is not from bench --json"),
        ([report({"ads/rms/8x8x8": row(float("nan"))})], [], "not positive and finite"),
        ([report(ADS), report(TRAIN, gpu="GPU 2")], [], "1.json is for GPU 2 in bf16"),
        ([report(ADS), report(TRAIN, dtype="fp16")], [], "expected GPU 1 in bf16"),
        ([report(ATTENTION)], [], "none of the cases is of a linear layer"),
        ([report(ADS)], ["--suites", "llm"], "--suites has llm; expected any of ads"),
        ([report(ADS)], ["--output", "0.json"], "--output is 0.json; expected an .svg file"),
    ],
)
def test_bad_input_is_named(chart, contents, flags, complaint):
    with pytest.raises(SystemExit, match=complaint):
        chart(contents, *flags)


def test_without_matplotlib_it_says_how_to_install_it(chart, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    with pytest.raises(SystemExit, match="pip install matplotlib"):
        chart([report(ADS)])
