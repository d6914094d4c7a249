"""The arithmetic, the memory and the kernels of a training step."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from support.calls import VECTORS, run
from support.gradients import TENSORS, correlated_upstream, forward, tensors_of
from support.linear_calls import make_backward_call
from support.operations import OPERATIONS
from support.paths import kernels_run

pytestmark = pytest.mark.usefixtures("through_the_operators")

K, N = 24, 40
few_and_many_rows = pytest.mark.parametrize("m", [16, 96])


def flops_of(function):
    with FlopCounterMode(display=False) as counter:
        result = function()
    return result, counter.get_total_flops()


@few_and_many_rows
@pytest.mark.parametrize(
    ("name", "wanted", "products"),
    [
        ("norm", TENSORS, 0),
        ("linear_norm", TENSORS, 2 * K * N),
        ("linear_norm", VECTORS, 0),
        ("linear_norm", ["x"], K * N),
        ("linear_norm", ["weight"], K * N),
        ("norm_linear", TENSORS, 2 * K * N),
        ("norm_linear", ["bias"], 0),
        ("norm_linear", ["norm_bias"], 0),
        ("norm_linear", ["x"], K * N),
        ("norm_linear", ["weight"], K * N),
        ("norm_linear", ["x", *VECTORS], K * N),
        ("linear_norm_linear", TENSORS, 2 * K * N + 2 * N * N),
        ("linear_norm_linear", ["bias2"], 0),
        ("linear_norm_linear", ["weight2"], N * N),
        ("linear_norm_linear", ["bias1", "norm_weight"], N * N),
        ("linear_norm_linear", ["x"], K * N + N * N),
        ("linear_norm_linear", ["weight1"], K * N + N * N),
        ("linear", TENSORS, 2 * K * N),
        ("linear", ["bias"], 0),
        ("linear_activation", ["x"], K * N),
        ("linear_activation", ["weight"], K * N),
        ("norm_mlp", TENSORS, 4 * K * N),
        ("norm_mlp", ["down_bias"], 0),
        ("norm_mlp", ["down_weight"], K * N),
        ("norm_mlp", ["up_bias", "norm_bias"], K * N),
        ("norm_mlp", ["x"], 2 * K * N),
        ("gated_norm_mlp_regrouped", TENSORS, 6 * K * N),
        ("gated_norm_mlp_regrouped", ["gate_weight"], 2 * K * N),
        ("gated_norm_mlp_regrouped", ["x", "norm_weight"], 3 * K * N),
        ("mlp_norm", TENSORS, 4 * K * N + 2 * N * N),
        ("mlp_norm", ["down_bias", *VECTORS], 0),
        ("mlp_norm", ["down_weight"], N * N),
        ("mlp_norm", ["gate_bias"], N * N),
        ("mlp_norm", ["up_weight"], K * N + N * N),
        ("mlp_norm", ["x"], 2 * K * N + N * N),
    ],
)
def test_flops_are_counted_and_frozen_tensors_cost_none(m, name, wanted, products):
    call = OPERATIONS[name].make("cpu", m, K, N, norm="layer", options=VECTORS, activation="gelu")
    upstream = correlated_upstream(call)
    backward, forward_flops = flops_of(lambda: forward(run, call, wanted))
    weights = [call[each] for each in call if "weight" in each and each != "norm_weight"]
    assert forward_flops == 2 * m * sum(weight.numel() for weight in weights)
    assert flops_of(lambda: backward(upstream))[1] == 2 * m * products


def test_the_flops_of_linear_norm_backward_are_counted(device):
    call = make_backward_call(device, 16, K, N, norm="rms")
    assert flops_of(lambda: run(call))[1] == 2 * 16 * K * N


def saved_by(call, wanted):
    """The names of the matrices that a call saves, and the bytes of all that is not an input."""
    saved = {}

    def pack(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward(run, call, wanted)
    inputs = [
        name for name in tensors_of(call) if saved.pop(call[name].data_ptr(), None) is not None
    ]
    further = sum(tensor.untyped_storage().nbytes() for tensor in saved.values())
    return [name for name in inputs if call[name].dim() == 2], further


ROW, STATISTIC = 2 * N, 4
BOTH_WEIGHTS = ["x", "weight1", "weight2"]
PLAIN_MLP = ["x", "up_weight", "down_weight"]
GATED_MLP = ["x", "up_weight", "gate_weight", "down_weight"]


@few_and_many_rows
@pytest.mark.parametrize(
    ("name", "settings", "inputs", "row_bytes"),
    [
        ("norm", {"norm": "rms"}, ["x"], STATISTIC),
        ("norm", {"options": VECTORS}, ["x"], 2 * STATISTIC),
        ("norm", {"options": ["residual", "return_sum"]}, [], ROW + STATISTIC),
        ("norm", {"options": ["residual"], "fp32": ["residual"]}, [], 2 * ROW + STATISTIC),
        ("linear_norm", {}, ["x", "weight"], ROW + STATISTIC),
        ("linear_norm", {"options": [*VECTORS, "residual"]}, ["x", "weight"], ROW + STATISTIC),
        ("norm_linear", {"options": VECTORS}, ["x", "weight"], 0),
        ("norm_linear", {"activation": "relu"}, ["x", "weight"], N),
        ("norm_linear", {"activation": "gelu"}, ["x", "weight"], ROW),
        ("linear_norm_linear", {}, BOTH_WEIGHTS, ROW + STATISTIC),
        ("linear_norm_linear", {"options": [*VECTORS, "residual"]}, BOTH_WEIGHTS, ROW + STATISTIC),
        ("linear_norm_linear", {"activation": "gelu"}, BOTH_WEIGHTS, 2 * ROW + STATISTIC),
        ("linear", {"options": ["bias", "residual"]}, ["x", "weight"], 0),
        ("linear_activation", {"activation": "gelu"}, ["x", "weight"], ROW),
        ("norm_mlp", {}, PLAIN_MLP, ROW),
        ("norm_mlp", {"activation": "relu"}, PLAIN_MLP, ROW),
        ("norm_mlp", {"activation": "gelu", "options": VECTORS}, PLAIN_MLP, 2 * ROW),
        ("norm_mlp", {"gated": True}, GATED_MLP, 3 * ROW),
        ("mlp_norm", {"gated": False, "activation": "relu"}, PLAIN_MLP, 2 * ROW + STATISTIC),
        ("mlp_norm", {"options": [*VECTORS, "residual"]}, GATED_MLP, 4 * ROW + STATISTIC),
    ],
)
def test_what_each_operation_saves(device, m, name, settings, inputs, row_bytes):
    call = OPERATIONS[name].make(device, m, K, N, **{"norm": "layer"} | settings)
    assert saved_by(call, TENSORS) == (inputs, m * row_bytes)


@few_and_many_rows
@pytest.mark.parametrize(
    ("name", "wanted", "inputs", "row_bytes"),
    [
        ("norm", "norm_bias", [], 0),
        ("linear_norm", "norm_bias", [], 0),
        ("linear_norm", "post_residual", [], 0),
        ("linear_norm", "bias", [], ROW + STATISTIC),
        ("linear_norm", "x", ["weight"], ROW + STATISTIC),
        ("linear_norm", "weight", ["x"], ROW + STATISTIC),
        ("norm_linear", "bias", [], 0),
        ("norm_linear", "norm_bias", ["weight"], 0),
        ("linear_norm_linear", "bias2", [], 0),
        ("linear_norm_linear", "x", ["weight1", "weight2"], ROW + STATISTIC),
        ("linear_norm_linear", "weight1", ["x", "weight2"], ROW + STATISTIC),
        ("norm_mlp", "down_bias", [], 0),
        ("norm_mlp", "up_bias", ["down_weight"], 0),
        ("norm_mlp", "x", PLAIN_MLP, 0),
        ("gated_norm_mlp_regrouped", "down_weight", [], ROW),
        ("gated_norm_mlp_regrouped", "gate_bias", ["down_weight"], 2 * ROW),
        ("mlp_norm", "norm_bias", [], 0),
        ("mlp_norm", "down_bias", [], ROW + STATISTIC),
        ("mlp_norm", "down_weight", [], 2 * ROW + STATISTIC),
        ("mlp_norm", "up_weight", ["x", "down_weight"], 3 * ROW + STATISTIC),
        ("mlp_norm", "x", GATED_MLP[1:], 3 * ROW + STATISTIC),
    ],
)
def test_nothing_is_saved_for_frozen_tensors(m, name, wanted, inputs, row_bytes):
    call = OPERATIONS[name].make("cpu", m, K, N, norm="layer", options=[*VECTORS, "post_residual"])
    assert saved_by(call, [wanted]) == (inputs, m * row_bytes)


@pytest.mark.hopper
@pytest.mark.parametrize(
    ("name", "wanted", "expected"),
    [
        ("norm", TENSORS, ["streaming_backward_kernel", "add_parts_kernel"]),
        ("norm", ["x"], ["streaming_backward_kernel"]),
        ("linear_norm", TENSORS, ["streaming_backward_kernel", "add_parts_kernel"]),
        ("norm_linear", TENSORS, ["NormBackward", "fold_backward_kernel", "add_parts_kernel"]),
        ("norm_linear", ["x"], ["NormBackward"]),
        (
            "linear_norm_linear",
            TENSORS,
            ["NormBackward", "fold_backward_kernel", "add_parts_kernel"],
        ),
        ("linear_norm_linear", ["x"], ["NormBackward"]),
    ],
)
def test_the_kernels_that_backward_launches(name, wanted, expected):
    call = OPERATIONS[name].make("cuda", 65536, 256, 256, norm="layer", options=VECTORS)
    upstream = correlated_upstream(call)
    backward = forward(run, call, wanted)
    kernels = kernels_run(lambda: backward(upstream))
    ours = ["NormBackward", "streaming_backward_kernel", "fold_backward_kernel", "add_parts_kernel"]
    assert [each for kernel in kernels for each in ours if each in kernel] == expected
