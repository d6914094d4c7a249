"""The workloads that the demo and the benchmark run, and their baselines."""

from dataclasses import replace

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from freenorm._bench import memory
from freenorm._bench.suites import OPERATIONS, SUITES
from freenorm._bench.workloads.attention import FlashNormAttention, Gdpa
from support.cli import in_fp64, tiny, trace_only
from support.paths import pretend_hopper


def variants():
    """Each class and pass once. The norms take turns, and a training step has the extras."""
    chosen = []
    for index, operation in enumerate(OPERATIONS.values()):
        for trains in [False] if operation.is_backward else [False, True]:
            has_extras = bool(operation.extras) and (trains or operation.is_backward)
            by_norm = operation.of_shape((1, 1, 1), has_extras)
            chosen.append(replace(by_norm[(index + trains) % len(by_norm)], trains=trains))
    of_the_demo = FlashNormAttention("layer", 1, 1, 1, dense=True, kernel="pytorch")
    return [tiny(workload) for workload in (*chosen, of_the_demo)]


def describe(workload):
    return f"{type(workload).__name__}{'.train' * workload.trains}/{workload}"


@pytest.fixture
def native_rms_backward():
    """PyTorch has this kernel only for GPUs, so its own decomposition stands in."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        name = "_fused_rms_norm_backward"
        if not torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", "CPU"):
            library.impl(name, getattr(torch._decomp.decompositions, name), "CPU")
        yield


@pytest.mark.parametrize(
    ("suite", "passes"),
    [("narrow", 2), ("back_narrow", 3), ("train", 13), ("norm", 2), ("norm_backward", 3)],
)
def test_the_floor_counts_passes_over_the_rows(suite, passes):
    for workload in SUITES[suite]:
        rows = 2 * workload.m * workload.n
        assert 2 * workload.least_elements() == pytest.approx(passes * rows, rel=0.01)


@pytest.mark.usefixtures("native_rms_backward")
@pytest.mark.parametrize("workload", variants(), ids=describe)
def test_the_ways_of_running_a_workload_agree(monkeypatch, workload):
    pretend_hopper(monkeypatch)
    trace_only(monkeypatch)
    # On the CPU, PyTorch's backward kernel takes no fp32 statistics with bf16 parameters.
    if workload.operation == "norm_backward" and workload.norm == "layer":
        workload = replace(workload, dtype=torch.float32)
    inputs = workload.make_inputs("cpu")
    ways = workload.eager_ways() | workload.compiled_ways()
    results = {name: way(inputs) for name, way in ways.items()}
    for baseline in results.keys() & {"eager", "compiled"} or {"triton"}:
        for ours, theirs in zip(results["freenorm"], results[baseline], strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert (ours - theirs).norm() < 0.02 * theirs.norm()


@pytest.mark.parametrize("workload", SUITES["mlp"] + SUITES["mlp_train"], ids=describe)
def test_the_matmul_of_an_mlp_has_all_its_products(workload):
    def flops(way):
        with FlopCounterMode(display=False) as counter:
            workload.eager_ways()[way](workload.make_inputs("meta"))
        return counter.get_total_flops()

    assert flops("matmul") == flops("eager")


def test_saved_bytes_count_each_storage_once_and_in_full():
    def forward(inputs):
        return (inputs["x"][:1] * inputs["x"][1:2],)

    assert memory.saved_bytes(forward, {"x": torch.ones(8, 4)}) == 8 * 4 * 4


@pytest.mark.parametrize("suite", SUITES)
def test_the_cases_of_a_suite_have_different_names(suite):
    assert len(set(map(describe, SUITES[suite]))) == len(SUITES[suite])


@pytest.mark.parametrize("workload", [*SUITES["attention"], *SUITES["attention_skew"]], ids=str)
def test_the_floor_of_attention_reads_q_k_and_v_and_writes_the_output(workload):
    inputs = workload.make_inputs("meta")
    assert 2 * workload.least_elements() == sum(inputs[name].nbytes for name in "qkvq")


@pytest.mark.parametrize("workload", SUITES["attention_train"], ids=str)
def test_the_floor_of_training_attention_adds_those_of_the_backward_pass(workload):
    inputs = workload.make_inputs("meta")
    forward, read, written = "qkvq", (*"qkv", "upstream"), "qkv"
    assert 2 * workload.least_elements() == sum(
        inputs[name].nbytes for name in (*forward, *read, *written)
    )


def test_the_skewed_batch_has_one_long_sequence_in_the_middle():
    workload = replace(SUITES["attention_skew"][0], heads=1)
    inputs = workload.make_inputs("cpu")
    lengths = inputs["cu_seqlens_q"].diff().tolist()
    assert sum(lengths) == len(inputs["q"])
    assert lengths.pop(384) == 200000
    assert (len(lengths), min(lengths), max(lengths)) == (767, 1, 64)


def test_every_input_set_has_the_same_lengths():
    first, second = (Gdpa(None, 8, 50, 1).make_inputs("cpu") for _ in range(2))
    assert torch.equal(first["cu_seqlens_q"], second["cu_seqlens_q"])
    assert not torch.equal(first["q"], second["q"])


@pytest.mark.gpu
@pytest.mark.parametrize("trains", [False, True])
def test_the_triton_baseline_agrees_with_pytorch(trains):
    pytest.importorskip("triton")
    workload = Gdpa(None, 5, 300, 2, trains=trains)
    inputs, way = workload.make_inputs(), workload.eager_ways()["triton"]
    for result, exact in zip(way(inputs), way(in_fp64(inputs)), strict=True):
        assert (result.cpu() - exact).norm() < 0.01 * exact.norm()
