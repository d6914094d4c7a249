"""The persistent kernels leave alone the SMs that PyTorch carves out for a collective."""

import json
from contextlib import contextmanager
from math import prod

import pytest
import torch

from support.calls import VECTORS, run
from support.families import FAMILIES, FREE, LONG, SHORT, Step, each_family, sm_count
from support.gradients import check_gradients
from support.operations import OPERATIONS

pytestmark = pytest.mark.hopper

CARVED = 32
ROW_LOOPS = ("streaming_backward_kernel", "fold_backward_kernel", "wide_pass_kernel")
PERSISTENT = ("gemm_kernel", *SHORT, *LONG, *ROW_LOOPS)


@contextmanager
def carved_out(sms):
    torch._C._set_sm_carveout_experimental(sms)
    try:
        yield
    finally:
        torch._C._set_sm_carveout_experimental(None)


def results_and_grids(step, trace):
    """Also returns the name and the CTAs of each launch of ours. Only a trace has the latter."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        results = step()
        torch.cuda.synchronize()
    profile.export_chrome_trace(str(trace))
    events = json.loads(trace.read_text())["traceEvents"]
    ours = [it for it in events if it.get("cat") == "kernel" and "freenorm" in it["name"]]
    return results, [(it["name"], prod(it["args"]["grid"])) for it in ours]


@each_family
def test_a_step_that_ran_before_keeps_within_the_rest(name, tmp_path):
    step, rest = Step(FAMILIES[name]), sm_count() - CARVED
    with carved_out(CARVED):
        assert step.planned_ctas() <= rest
        with step.with_other_values():
            step()
        results, grids = results_and_grids(step, tmp_path / "trace.json")
    step.assert_launches_its_kernels([kernel for kernel, _ in grids])
    persistent = [grid for grid in grids if any(part in grid[0] for part in PERSISTENT)]
    assert persistent
    assert [(kernel, ctas) for kernel, ctas in persistent if ctas > rest] == []
    step.assert_close(results)
    step.assert_same(step())


@pytest.mark.parametrize("name", ["one_tile", "short_global"])
def test_the_plan_follows_the_setting(name):
    step = Step(FAMILIES[name])
    whole = step.planned_ctas()
    with carved_out(CARVED):
        assert 0 < step.planned_ctas() <= sm_count() - CARVED < whole
    assert step.planned_ctas() == whole


@each_family
def test_a_carve_out_of_every_sm_or_more(name):
    step = Step(FAMILIES[name].shrunk().on(FREE))
    for sms in (sm_count(), 1000):
        with step.with_other_values():
            step()
        with carved_out(sms):
            assert step.plan() != "PyTorch operators"
            step.assert_close(step())


@pytest.mark.parametrize("width", [1001, 4097, 8211, 20000, 32768, 32783])
def test_a_norm_claims_ragged_and_wide_rows_on_16_sms(width):
    """Each CTA or cluster has several parts. The widest rows are too wide to stay ragged here."""
    rows = max(8_000_000 // width, 500)
    call = OPERATIONS["norm"].make("cuda", rows, n=width, norm="layer", options=VECTORS)
    with carved_out(sm_count() - 16):
        check_gradients(run, call)
