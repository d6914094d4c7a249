"""The smooth activations where most inputs are negative, as they are in trained MLPs.

The results are small there, so an error that is harmless beside a positive input would show.
"""

from itertools import product

import pytest
import torch

from support.baselines import ERROR_ALLOWANCE, unfused
from support.calls import map_tensors, without
from support.gradients import results_and_gradients
from support.mlp import ACTIVATION_BACKWARD, BACKWARD, BACKWARD_PATHS, HIDDEN, plain_and_gated
from support.operations import OPERATIONS
from support.paths import CPU, PLANNED, PRE_NORM_PATHS, TRAINING_PATHS

# Each activation with each mean of its inputs, which have a spread of 1.
CASES = list(product(["gelu", "gelu_tanh", "silu"], [-1, -3, -6]))
# Here the hardware's tanh has no digit left of SiLU.
FAR_CASES = [("silu", -12), ("silu", -20)]
# Around -6, the largest few in 10000 results make most of the error, so a call needs many.
ELEMENTS = 2**20


def with_mean(call, activation, mean):
    """Sets the bias before the activation. That layer's product has a spread of 1."""
    name = next(it for it in ("gate_bias", "up_bias", "bias") if it in call)
    return call | {"activation": activation, name: torch.full_like(call[name], mean)}


def assert_within_the_allowance(results, baseline, call, mean):
    """`baseline` computes the results with PyTorch's operators, in the dtype of its call."""
    truths = baseline(map_tensors(torch.Tensor.double, call))
    for index, (ours, theirs, truth) in enumerate(
        zip(results, baseline(call), truths, strict=True)
    ):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        ratio = ((ours - truth).norm() / (theirs - truth).norm()).item()
        assert ratio <= ERROR_ALLOWANCE, f"result {index} of {call['activation']} around {mean}"


@plain_and_gated
@pytest.mark.parametrize("path", PRE_NORM_PATHS)
def test_the_forward_pass(path, gated, dtype):
    settings = {"norm": "rms", "gated": gated, "keeps": False, "dtype": dtype, "options": ["bias"]}
    layer = HIDDEN.make(path.device, 64, 64, ELEMENTS // 64, **settings)
    for activation, mean in CASES + FAR_CASES * (dtype == torch.bfloat16):
        call = with_mean(layer, activation, mean)
        assert_within_the_allowance(HIDDEN.run(path, call), HIDDEN.unfused, call, mean)


def check_the_derivative(subject, path, shape, **settings):
    """These operators read the preactivations that a forward pass saved, and no bias."""
    call = subject.make(path.device, *shape, activation=None, sums=False, **settings)
    name = "gate" if "gate" in call else "up"
    for activation, mean in CASES:
        inputs = (mean + torch.randn(call[name].shape)).to(call[name])
        call |= {"activation": activation, name: inputs}
        assert_within_the_allowance(subject.run(path, call), subject.unfused, call, mean)


@plain_and_gated
@pytest.mark.parametrize("path", BACKWARD_PATHS)
def test_the_derivative_after_a_gemm(path, gated, dtype):
    check_the_derivative(BACKWARD, path, (1024, 64, ELEMENTS // 1024), gated=gated, dtype=dtype)


@plain_and_gated
@pytest.mark.parametrize("path", [CPU, PLANNED])
def test_the_derivative_alone(path, gated, dtype):
    shape = 1024, ELEMENTS // 1024
    check_the_derivative(ACTIVATION_BACKWARD, path, shape, gated=gated, dtype=dtype)


@pytest.mark.parametrize("path", TRAINING_PATHS)
@pytest.mark.parametrize("name", ["norm_linear", "norm_mlp", "gated_norm_mlp_regrouped"])
def test_a_training_step(name, path, dtype):
    operation, settings = OPERATIONS[name], {"norm": "rms", "dtype": dtype, "options": ["bias"]}
    # An MLP's last bias and its residual would hide the error of what they are added to.
    layers = without(
        operation.make(path.device, 1024, 64, ELEMENTS // 1024, **settings), "down_bias"
    )
    layers |= operation.norm_alone
    upstream = [torch.randn_like(result) for result in unfused(layers)]

    def baseline(call):
        return results_and_gradients(unfused, call, upstream)

    for activation, mean in CASES:
        call = with_mean(layers, activation, mean)
        assert_within_the_allowance(operation.step(path, call, upstream), baseline, call, mean)
