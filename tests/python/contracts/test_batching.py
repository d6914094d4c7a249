"""Under `vmap`, a batch of inputs is one call, and a batch of parameters is a loop."""

import pytest
import torch

import freenorm
from support import attention as attention_support
from support.baselines import assert_accurate, exact, unfused
from support.calls import EVERYTHING, MATRICES, map_tensors, run
from support.gradients import OperatorCalls, assert_equal, gradients
from support.linear_calls import BACKWARD_OPTIONS, make_backward_call
from support.operations import FUNCTIONS, OPERATIONS

SAMPLES = 3


def stacked(calls, names, dim=0):
    return {name: torch.stack([each[name] for each in calls], dim) for name in names}


def vmapped(function, call, batch, dim=0):
    return torch.vmap(lambda sample: function(call | sample), dim)(batch)


def counting(function, *arguments):
    """The results, and how often our operators ran."""
    with OperatorCalls() as calls:
        results = function(*arguments)
    return results, sum(name in calls.arguments for name in calls.order)


def links_of(name):
    """How many operators one call runs."""
    return max(1, OPERATIONS[name].linears)


def make_samples(name, device):
    settings = {"norm": "layer", "options": EVERYTHING, "activation": "gelu"}
    return [OPERATIONS[name].make(device, 5, 16, 24, **settings) for _ in range(SAMPLES)]


def assert_each_accurate(results, call, samples, names):
    for index, sample in enumerate(samples):
        own = call | {name: sample[name] for name in names}
        assert_accurate([result[index] for result in results], exact(own), unfused(own))


@pytest.mark.parametrize("dim", [0, 1, 2])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_batch_of_rows_is_one_call(hopper, name, dim):
    samples = make_samples(name, hopper)
    names = [each for each in ("x", *MATRICES) if each in samples[0]]
    results, count = counting(vmapped, run, samples[0], stacked(samples, names, dim), dim)
    assert count == links_of(name)
    assert_each_accurate(results, samples[0], samples, names)


@pytest.mark.parametrize("varies", ["x", "residual"])
@pytest.mark.parametrize(
    "name", [name for name in FUNCTIONS if "residual" in OPERATIONS[name].options]
)
def test_samples_may_share_rows(hopper, name, varies):
    samples = make_samples(name, hopper)
    results, count = counting(vmapped, run, samples[0], stacked(samples, [varies]))
    assert count == links_of(name)
    assert_each_accurate(results, samples[0], samples, [varies])


def a_parameter_of(name):
    if OPERATIONS[name].has_norm:
        return "norm_weight"
    return "down_bias" if OPERATIONS[name].has_gate else "bias"


@pytest.mark.parametrize("trains_x", [True, False], ids=["x", "parameter"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_nested_maps_over_single_rows_train_as_the_whole_batch_does(hopper, name, trains_x):
    options = [a_parameter_of(name).removeprefix("down_")]
    call = OPERATIONS[name].make(hopper, 6, 16, 24, norm="layer", options=options)
    trains = "x" if trains_x else a_parameter_of(name)
    call["x"] = call["x"].view(2, 3, -1)

    def by_row(call):
        return torch.vmap(torch.vmap(lambda row: run(call | {"x": row})))(call["x"])

    results, count = counting(by_row, call)
    assert count == links_of(name)
    assert_equal(results, run(call))
    assert_equal(*(gradients(each, call, results, [trains]) for each in (by_row, run)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_batch_of_parameters_is_a_call_for_each(hopper, name):
    samples, names = make_samples(name, hopper), ["x", a_parameter_of(name)]
    results, count = counting(vmapped, run, samples[0], stacked(samples, names))
    assert count == SAMPLES * links_of(name)
    assert_each_accurate(results, samples[0], samples, names)


@pytest.mark.parametrize("names", [["grad_output"], ["normalized", "rstd", "grad_sum"]])
def test_linear_norm_backward_is_one_call(hopper, names):
    settings = {"norm": "layer", "options": BACKWARD_OPTIONS}
    samples = [make_backward_call(hopper, 5, 16, 24, **settings) for _ in range(SAMPLES)]
    results, count = counting(vmapped, run, samples[0], stacked(samples, names, 1), 1)
    assert count == 1
    assert_each_accurate(results, samples[0], samples, names)


def test_a_module_is_one_call_even_for_no_samples(hopper):
    module = freenorm.nn.LayerNorm(16, device=hopper, dtype=torch.bfloat16)
    for size in (SAMPLES, 0):
        x = torch.randn(size, 5, 16, device=hopper, dtype=torch.bfloat16)
        output, count = counting(torch.vmap(module), x)
        assert count == 1
        assert_equal(output, freenorm.layer_norm(x, module.weight, module.bias))


def test_a_batch_compiles(hopper):
    samples = make_samples("norm_mlp", hopper)
    torch.compiler.reset()
    compiled = torch.compile(vmapped, fullgraph=True, dynamic=True, backend="aot_eager")
    call = map_tensors(torch.Tensor.requires_grad_, samples[0].copy())
    assert_each_accurate(compiled(run, call, stacked(samples, ["x"])), call, samples, ["x"])


OFFSETS = ["cu_seqlens_q", "cu_seqlens_k"]
PACKED = {"lengths": (5, 0, 9), "padding": (2, 3)}
LAYOUTS = {
    "dense": ({"dense": (2, 9), "keys": 20}, ["q", "k", "v"]),
    "shared_keys": ({"dense": (2, 9), "keys": 20, "activation": "softmax"}, ["q"]),
    "shared_queries": ({"dense": (2, 9), "keys": 20, "shares_q": True}, ["k", "v"]),
    "packed_queries": ({**PACKED, "keys": 20}, ["q"]),
    "packed_keys": ({"dense": (3, 9), "keys": (4, 7, 0)}, ["q", "k", "v"]),
    "own_offsets": ({**PACKED, "keys": (4, 7, 6), "causal": True}, ["q", "k", "v", *OFFSETS]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_attention_is_one_call_on_all_the_sequences(hopper, layout):
    settings, names = LAYOUTS[layout]
    settings = {"size": 64, "affine": attention_support.AFFINE, **settings}
    samples = [attention_support.make_call(hopper, **settings) for _ in range(SAMPLES)]
    for name in set(names) & set(OFFSETS):  # One sample gives up its first and last rows.
        samples[1][name][0] += 1
        samples[1][name][-1] -= 2
    call = samples[0] | stacked(samples, names)

    def together(call):
        return vmapped(run, call, {name: call[name] for name in names})

    def one_by_one(call):
        calls = [call | {name: call[name][index] for name in names} for index in range(SAMPLES)]
        return (torch.stack([run(each)[0] for each in calls]),)

    (output,), count = counting(together, call)
    assert count == 1
    for found, sample in zip(output, samples, strict=True):
        attention_support.assert_matches([found], call | {name: sample[name] for name in names})
    upstream = [torch.randn_like(output)]
    grads, expected = (
        gradients(each, call, upstream, attention_support.TENSORS)
        for each in (together, one_by_one)
    )
    for grad, truth in zip(grads, expected, strict=True):
        assert (grad - truth).norm() < 0.02 * truth.norm()
