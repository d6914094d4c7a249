"""Random calls of every operation, on every path and between guard bands, against fp64.

`--cases` says how many, and `--case` picks one by its seed.
"""

import re
from functools import partial

import pytest
import torch

from support import attention as attention_support
from support.baselines import assert_roughly_accurate
from support.calls import explain, map_tensors, run
from support.gradients import correlated_upstream, results_and_gradients, tensors_of
from support.guard_bands import GuardBands
from support.layouts import LAYOUTS
from support.operations import ATTENTION, OPERATIONS
from support.paths import Path, pretend_hopper
from support.random_cases import draw_case, layout_for, some_of

PYTORCHS_KERNELS = ("PyTorch operators", "scaled_dot_product_attention")
REFUSAL = re.compile("matches the request|the requested path|asks for a fused kernel")


def upstream_for(case, call):
    if case.name in ATTENTION:
        upstream = [attention_support.AttentionPath("fused").upstream_for(call)]
    else:
        upstream = correlated_upstream(call)
    return [grad.clamp(-2, 2) / 16 for grad in upstream]  # Keeps the sums over rows within fp16.


def first_that_is_not_refused(case, step):
    """Returns the results of `step`, and whether no fused path had to be left to the planner."""

    def loosened(path, name):
        return Path(path.name if path.name in ("fastest", "unfused") else name)

    def attempt(forward, backward):
        print(f"forward: {forward}\nbackward: {backward}")
        with forward.forced(), backward.forced(backward=True):
            return step()

    paths = case.forward, case.backward
    for name in ("fused", "fastest"):
        try:
            return attempt(*paths), True
        except RuntimeError as error:
            if not REFUSAL.search(str(error)):
                raise
            print(f"refused: {error}")
        paths = [loosened(path, name) for path in paths]
    return attempt(*paths), False


def check(seed, device):
    """Returns whether the fused paths that the case asks for ran, with some tile."""
    case, draw = draw_case(seed)
    print(f"pytest tests/python/contracts/test_random_cases.py -k {device} --case {seed}\n{case}")
    torch.manual_seed(seed)
    is_attention = case.name in ATTENTION
    unfused = OPERATIONS[case.name].unfused
    call = case.make(device)
    upstream = upstream_for(case, call)
    names = [] if "grad_output" in call else tensors_of(call)
    wanted = some_of(draw, names, draw.choice([0, 0.5, 1, 1, 1]))
    print(f"gradients: {wanted}")

    bands = GuardBands(device)

    def placed(name, tensor):
        if layout := layout_for(draw, tensor):
            print(f"{name}: {layout}")
            tensor = LAYOUTS[layout](tensor)
        return bands.input(tensor)

    placed_call = {name: map_tensors(partial(placed, name), call[name]) for name in call}
    placed_upstream = [placed("upstream", grad) for grad in upstream]

    def run_between_bands(call):
        results = run(call)
        if device == "cuda" and not explain(call).kernel.startswith(PYTORCHS_KERNELS):
            assert all(map(bands.holds, results)), "a result has no guard bands"
        return results

    with bands.around_allocations():
        step = partial(
            results_and_gradients, run_between_bands, placed_call, placed_upstream, wanted
        )
        results, was_forced = first_that_is_not_refused(case, step)
    bands.assert_intact()
    wide = map_tensors(torch.Tensor.double, call)
    truths, usual = (results_and_gradients(unfused, it, upstream, wanted) for it in (wide, call))
    rows = upstream[0].shape[: -2 if is_attention else -1].numel()
    if "cu_seqlens_q" in call:
        rows = sum(case.settings["lengths"])
    assert_roughly_accurate(results, truths, usual, case.settings["dtype"], rows)
    return was_forced


@pytest.mark.random_cases(1)
def test_a_random_call(device, seed, monkeypatch, known_seed):
    if device == "cpu":
        pretend_hopper(monkeypatch)
    check(seed, device)


@pytest.mark.hopper
def test_most_requests_for_a_fused_path_are_met(known_seed):
    """Otherwise the random calls would pass without running the kernels."""
    seeds = [seed for seed in range(90) if draw_case(seed)[0].forward.name == "fused"]
    assert sum(check(seed, "cuda") for seed in seeds) > len(seeds) / 3
