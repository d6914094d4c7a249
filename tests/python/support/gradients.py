"""Takes the gradients of a call, and compares them with fp64."""

import itertools

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support.baselines import (
    assert_accurate,
    assert_roughly_accurate,
    exact,
    unfused,
    unfused_hidden,
)
from support.calls import HEAD_VECTORS, MATRICES, VECTORS, as_tuple, map_tensors, run
from support.paths import poison_free_memory

MLP_TENSORS = ("up_weight", "gate_weight", "down_weight", "up_bias", "gate_bias", "down_bias")
LINEAR_TENSORS = (
    "x",
    "weight",
    "weight1",
    "weight2",
    "bias1",
    "bias2",
    *MLP_TENSORS,
    *VECTORS,
    *MATRICES,
    "branch_scale",
    "branch_norm_weight",
    *HEAD_VECTORS,
)
# Every argument that has a gradient, in the order in which the gradients are returned.
TENSORS = (
    *LINEAR_TENSORS,
    "q",
    "k",
    "v",
    "pre_norm_weight",
    "pre_norm_bias",
    "post_norm_weight",
    "post_norm_bias",
)
# Where an activation's derivative jumps.
KINKS = {"relu": [0], "leaky_relu": [0], "hardswish": [-3, 3]}


def tensors_of(call):
    return [name for name in TENSORS if name in call]


def subsets(names):
    return [each for size in range(len(names)) for each in itertools.combinations(names, size + 1)]


def forward(function, call, wanted=TENSORS):
    """Returns a function from the results' gradients to those of the `wanted` tensors."""
    chosen = {name: call[name] for name in wanted if name in call}
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), chosen)
    results = function(call | leaves)
    flat = [leaf for each in leaves.values() for leaf in as_tuple(each)]

    def backward(upstream):
        used = [pair for pair in zip(results, upstream, strict=True) if pair[0].requires_grad]
        return torch.autograd.grad([r for r, _ in used], flat, [g.to(r.dtype) for r, g in used])

    return backward


def gradients(function, call, upstream, wanted=TENSORS):
    return forward(function, call, wanted)(upstream)


def results_and_gradients(function, call, upstream, wanted=TENSORS):
    results = []

    def keeping_the_results(call):
        results.extend(function(call))
        return results

    backward = forward(keeping_the_results, call, wanted)
    return [*(result.detach() for result in results), *(backward(upstream) if wanted else ())]


def exact_gradients(call, upstream, wanted=TENSORS, function=unfused):
    return gradients(function, map_tensors(torch.Tensor.double, call), upstream, wanted)


def correlated_upstream(call):
    """Random gradients would hide the terms that correct for the mean and the scale."""
    upstream = [result + 0.5 + torch.randn_like(result) for result in unfused(call)]
    # Beside a kink, the luck of one rounding would outweigh every other error.
    for kink in KINKS.get(call.get("activation"), []):
        if "up_weight" in call:  # A row's gradient passes through all of its preactivations.
            is_near = ((unfused_hidden(call)[-1] - kink).abs() < 0.0625).any(-1, keepdim=True)
            upstream = [grad.masked_fill(is_near, 0) for grad in upstream]
            continue
        for grad, preactivation in zip(upstream, unfused(call | {"activation": None}), strict=True):
            grad.masked_fill_((preactivation - kink).abs() < 0.125, 0)
    return upstream


def assert_gradients_accurate(grads, call, upstream, wanted=TENSORS, baseline=unfused):
    exacts = exact_gradients(call, upstream, wanted, baseline)
    assert_accurate(grads, exacts, gradients(baseline, call, upstream, wanted))


def assert_step_matches(found, call, upstream, wanted):
    """Judges what `results_and_gradients` found, with the bound of `assert_roughly_accurate`."""
    wide = map_tensors(torch.Tensor.double, call)
    truths, usual = (results_and_gradients(unfused, it, upstream, wanted) for it in (wide, call))
    assert_roughly_accurate(found, truths, usual, call["x"].dtype, len(call["x"]))


class OperatorCalls(TorchDispatchMode):
    """Keeps the arguments of the last call of each of our operators, by its name.

    `named` has them by their own names.
    `order` has the names of all operators, PyTorch's too, as they ran.
    """

    def __init__(self):
        super().__init__()
        self.arguments, self.named, self.order = {}, {}, []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.order.append(operator.overloadpacket.__name__.strip("_"))
        if operator.namespace == "freenorm":
            self.arguments[self.order[-1]] = args
            names = [argument.name for argument in operator._schema.arguments]
            self.named[self.order[-1]] = dict(zip(names, args, strict=True))
        return operator(*args, **kwargs or {})


def gradients_into_poison(function, call, upstream, wanted):
    """Returns the gradients, and the names of our operators that the backward pass ran."""
    poison = poison_free_memory if call["x"].is_cuda else lambda: None
    poison()
    backward = forward(function, call, wanted)
    poison()
    with OperatorCalls() as calls:
        return backward(upstream), set(calls.arguments)


def check_gradients(function, call, upstream=None, wanted=TENSORS):
    """Returns the names of our operators that the backward pass ran."""
    upstream = upstream or correlated_upstream(call)
    grads, operators = gradients_into_poison(function, call, upstream, wanted)
    assert_gradients_accurate(grads, call, upstream, wanted)
    return operators


def check_both_directions(call):
    training = map_tensors(lambda tensor: tensor.detach().requires_grad_(), call)
    for each in (call, training):
        assert_accurate(run(each), exact(call), unfused(call))
    check_gradients(run, call)


def check_finite_differences(check, call, function=run):
    names = tensors_of(call)
    leaves = [call[name].requires_grad_() for name in names]
    assert check(lambda *tensors: function(call | dict(zip(names, tensors, strict=True))), leaves)


def assert_equal(tensors, expected):
    torch.testing.assert_close(tensors, expected, rtol=0, atol=0)
