"""The benchmark's workloads of long attention, their baselines and their table."""

from dataclasses import replace

import pytest
import torch

from freenorm._bench.baselines.attention import SOFTMAX_KERNELS
from freenorm._bench.suites import SUITES
from freenorm._bench.tables import LONG_ATTENTION_TIMES
from freenorm._bench.workloads.attention import Gdpa
from freenorm._bench.workloads.workload import compiled, fresh_leaves
from freenorm._cli import bench
from support.cli import in_fp64, tiny, trace_only

LONG_SUITES = ("attention_long", "attention_long_train", "attention_long_alone")
WORKLOADS = [workload for suite in LONG_SUITES for workload in SUITES[suite]]

# Each ends inside a tile. Triton specializes them as it does the suites' shapes.
SMALL = {
    "jagged": Gdpa(None, 5, 300, 4, keys=256),
    "causal": Gdpa(None, 2, 272, 4, keys=272, dense=True, activation="silu", causal=True),
    "unmasked": Gdpa(None, 2, 272, 4, keys=272, dense=True),
    "softmax": Gdpa(None, 2, 256, 4, keys=256, dense=True, activation="softmax"),
}


def describe(workload):
    return f"{workload.operation}{'.train' * workload.trains}/{workload}"


def output_and_gradients(forward, inputs):
    leaves = fresh_leaves(inputs)
    (output,) = forward(leaves)
    return output, *torch.autograd.grad(output, [leaves[n] for n in "qkv"], inputs["upstream"])


def assert_agrees_with_pytorch(forward, workload):
    inputs = replace(workload, trains=True).make_inputs()
    expected = output_and_gradients(replace(workload, kernel="pytorch").pytorch, in_fp64(inputs))
    for result, exact in zip(output_and_gradients(forward, inputs), expected, strict=True):
        assert (result.cpu() - exact).norm() < 0.01 * exact.norm()


@pytest.mark.parametrize("workload", dict.fromkeys(map(tiny, WORKLOADS)), ids=describe)
def test_every_way_that_the_cpu_has_agrees_with_plain_pytorch(monkeypatch, workload):
    trace_only(monkeypatch)
    workload = replace(workload, dtype=torch.float32)
    inputs = workload.make_inputs("cpu")
    expected = workload._step(replace(workload, kernel="pytorch").pytorch)(inputs)
    ways = workload.eager_ways() | workload.compiled_ways()
    for name in ways.keys() - ({"cudnn", "flex"} if workload.trains else {"cudnn"}):
        torch.testing.assert_close(ways[name](inputs), expected, rtol=1e-4, atol=1e-4)


def test_one_back_end_never_runs_the_graph_of_another(monkeypatch):
    trace_only(monkeypatch)
    workload = tiny(SMALL["softmax"])
    inputs, ways = workload.make_inputs("cpu"), workload.compiled_ways()
    ways["flash"](inputs)
    with pytest.raises(RuntimeError, match="No viable backend"):  # The CPU has no cuDNN.
        ways["cudnn"](inputs)


@pytest.mark.parametrize("workload", WORKLOADS, ids=describe)
def test_the_inputs_have_the_shapes_that_the_name_gives(workload):
    batch, length, keys, heads = map(int, str(workload).split("/")[1].split("x"))
    inputs = workload.make_inputs("meta")
    assert inputs["k"].shape == inputs["v"].shape == (batch, keys, heads, 128)
    if "jagged" in str(workload):
        assert inputs["q"].shape == SUITES["attention_options"][0].make_inputs("meta")["q"].shape
    else:
        assert inputs["q"].shape == (131072 // length, length, 4, 128)


@pytest.mark.parametrize("workload", dict.fromkeys(map(tiny, WORKLOADS)), ids=describe)
def test_flops_count_the_pairs_that_are_not_masked(workload):
    inputs = workload.make_inputs("cpu")
    weights = torch.ones(*inputs["q"].shape[:-2], workload.keys)
    pairs = (weights.tril() if workload.causal else weights).sum().item()
    products = 7 if workload.trains else 2
    assert workload.flops == products * 2 * pairs * workload.heads * 128


def test_the_speedup_is_over_the_fastest_baseline_that_ran():
    times = {"flash": 300, "flex": 150, "freenorm": 100}
    assert bench.with_best_baseline(times, 5e10) == times | {"tflops": 500, "speedup": 1.5}
    assert bench.with_best_baseline({"freenorm": 100}, 5e10) == {"freenorm": 100, "tflops": 500}


def test_the_summary_gives_the_geometric_mean_and_the_worst():
    summary = LONG_ATTENTION_TIMES.summary([{"speedup": 0.5}, {"speedup": 8}])
    assert summary == "geometric mean of 2: speedup 2.00 (worst 0.50)"


@pytest.mark.hopper
@pytest.mark.parametrize("kernel", SOFTMAX_KERNELS)
def test_the_softmax_baselines_agree_with_pytorch(kernel):
    torch.compiler.reset()
    workload = SMALL["softmax"]
    assert_agrees_with_pytorch(compiled(replace(workload, kernel=kernel).pytorch), workload)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("case", "choices"), [("jagged", range(5)), ("causal", range(4)), ("unmasked", [0])]
)
def test_whichever_kernel_the_tuning_picks_agrees_with_pytorch(monkeypatch, case, choices):
    triton_long = pytest.importorskip("freenorm._bench.baselines.triton_long")
    for choice in choices:
        monkeypatch.setattr(triton_long, "_fastest", lambda _, among, i=choice: i % len(among))
        assert_agrees_with_pytorch(replace(SMALL[case], kernel="triton").pytorch, SMALL[case])
