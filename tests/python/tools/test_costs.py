"""The programs in benchmarks/costs, with no GPU. No test judges a time."""

import csv
import importlib
import random
from collections import Counter
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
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
    assert set(paths) == set(PATHS) - {"fused", "portable"}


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


def test_a_clock_that_drops_midway_favours_no_way(program):
    order = [way for seed in range(5) for way in random.Random(seed).sample(range(14), 14)]
    times = [(1 + way / 100) * (1 if at < 33 else 1.15) for at, way in enumerate(order)]
    found = program("collect").at_one_clock(order, times)
    assert [each / found[0] for each in found] == pytest.approx(1 + np.arange(14) / 100)


def test_the_header_has_a_range_around_each_value_and_takes_new_values(program, tmp_path):
    model, copy = program("model"), tmp_path / "parameters.h"
    text = model.HEADER.read_text()
    parameters = model.read_parameters(model.HEADER)
    assert len(parameters) == text.count("  double ")
    assert all(0 < each.least <= each.value <= each.most for each in parameters)
    copy.write_text(text)
    model.write_values(copy, [each.most for each in parameters])
    assert model.read_parameters(copy) == [each._replace(value=each.most) for each in parameters]
    model.write_values(copy, [each.value for each in parameters])
    assert copy.read_text() == text


def test_the_objectives_slopes_are_its_derivatives(program):
    times, estimates = np.random.default_rng(0).uniform(1, 1.1, (2, 7))
    objective = program("objective").Objective(np.array([2, 2, 2, 5, 5, 6, 6]), times)
    here, nudge = np.log(estimates), 1e-6
    rises = [
        objective(here + step).value - objective(here - step).value for step in nudge * np.eye(7)
    ]
    np.testing.assert_allclose(objective(here).slopes, np.array(rises) / (2 * nudge), atol=1e-6)


def test_the_fit_finds_the_parameters_behind_timings_and_ignores_held_out_calls(program):
    model, random = program("model"), np.random.default_rng(0)
    work, calls = random.uniform(0, 1, (400, 2)) ** 3, np.arange(400) // 4
    is_held_out = calls % 3 == 0
    cycles = np.where(is_held_out, random.uniform(1, 9, 400), work @ [3, 70])
    rows = np.rec.fromarrays([calls, is_held_out, cycles], names="call,is_held_out,cycles")
    file = SimpleNamespace(rows=rows, estimates=lambda values: work @ values[:2])
    ranges = {"small": (1, 100), "large": (1, 100), "unused": (2, 8)}
    parameters = [model.Parameter(name, 1, *each) for name, each in ranges.items()]
    np.testing.assert_allclose(program("fit").fit([file], parameters), [3, 70, 4], rtol=0.02)
