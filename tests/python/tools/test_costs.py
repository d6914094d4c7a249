"""The programs in benchmarks/costs, with no GPU. No test judges a time."""

import csv
import importlib
from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from torch.utils._pytree import tree_leaves

from freenorm._plan import PATHS

COSTS = Path(__file__).parents[3] / "benchmarks" / "costs"
SMS = 132


@pytest.fixture
def program(monkeypatch):
    monkeypatch.syspath_prepend(COSTS)
    return importlib.import_module


@pytest.fixture
def sample(program):
    return list(islice(program("calls").calls(seed=0), 220))


def test_the_calls_are_seeded_and_a_short_prefix_has_every_operation(program, sample):
    assert sample == list(islice(program("calls").calls(seed=0), len(sample)))
    assert {call.operation for call in sample[:11]} == set(program("calls").Operation)
    for least, most in [(1, 64), (65, 1999), (2000, 16_000), (100_000, 1_000_000)]:
        assert sum(least <= call.m <= most for call in sample) >= 10


def test_each_operator_takes_the_operands_of_its_calls(program, sample):
    operands = program("operands")
    for call in sample:
        small = call._replace(m=3, k=16, n=8)
        results = operands.operator_of(small)(*operands.arguments_of(small, "cpu")([]))
        matrices = [each for each in tree_leaves(results) if each is not None and each.dim() == 2]
        assert matrices
        assert all(each.shape == (3, 8) and each.isfinite().all() for each in matrices)


def test_a_shortlist_has_the_planners_choice_and_nothing_that_it_refuses(program, sample):
    shortlist = program("shortlist")
    planned = shortlist.Request(PATHS.index("lazy"), 64, 64, 2, 0, 1)

    def kernel_of(request):
        request = planned if request in (shortlist.FASTEST, shortlist.FUSED) else request
        tile = f"{request.tile_rows}x{request.tile_columns}"
        return None if tile == "128x128" else f"A {tile} kernel for {request}"

    paths = Counter()
    for call in sample:
        requests = shortlist.shortlist(call, SMS, kernel_of)
        assert requests[:2] == [shortlist.CUBLAS, shortlist.FASTEST]
        assert len(set(requests)) == len(requests) < 25
        assert all(map(kernel_of, requests))
        assert planned in requests or not call.norm or call.normalizes_product()
        paths.update(PATHS[request.path] for request in requests)
    assert set(paths) == set(PATHS) - {"fused"}


def test_a_call_that_fails_loses_no_other(program, sample, monkeypatch, tmp_path, capsys):
    collect, cublas = program("collect"), program("shortlist").CUBLAS

    def measure(call, stopwatch):
        if call == sample[1]:
            raise RuntimeError("no memory")
        return {cublas: 2.5}

    monkeypatch.setattr(collect, "measure", measure)
    monkeypatch.setattr(collect, "Stopwatch", lambda: None)
    monkeypatch.setattr(collect, "device_facts", lambda: {"name": "A GPU"})
    monkeypatch.setattr(collect, "time", SimpleNamespace(monotonic=iter(range(9)).__next__))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    collect.collect(tmp_path / "gpu.csv", seconds=3.5, seed=0, first=0)
    rows = list(csv.reader((tmp_path / "gpu.csv").read_text().splitlines()))
    assert rows[:3] == [["name"], ["A GPU"], []]
    assert [list(map(float, row)) for row in rows[4:]] == [
        [*sample[index], *cublas, 2.5] for index in (0, 2)
    ]
    assert "no memory" in capsys.readouterr().err
