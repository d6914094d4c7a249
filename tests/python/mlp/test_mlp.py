"""What norm_mlp and mlp_norm have in common."""

import pytest
import torch

from support.baselines import ACTIVATIONS, unfused
from support.calls import EVERYTHING, VECTORS, explain, run, without
from support.gradients import (
    OperatorCalls,
    check_both_directions,
    check_finite_differences,
    correlated_upstream,
    forward,
    gradients,
)
from support.mlp import plain_and_gated
from support.operations import OPERATIONS
from support.paths import kernels_run, set_unsupported

pytestmark = pytest.mark.usefixtures("through_the_operators")


@pytest.fixture
def device(planned_or_unfused):
    return planned_or_unfused


@pytest.fixture(params=["norm_mlp", "mlp_norm"])
def make(request):
    def make(device, *shape, **settings):
        defaults = {"norm": "layer", "activation": "silu", "gated": True, "options": EVERYTHING}
        return OPERATIONS[request.param].make(device, *shape, **defaults | settings)

    return make


@plain_and_gated
@pytest.mark.parametrize("activation", [None, "relu", "leaky_relu", "relu2"])
def test_each_kind_of_activation_keeps_what_it_needs(make, device, gated, activation):
    # With so few preactivations in a row, many rows have none beside a kink.
    call = make(device, 600, 136, 16, gated=gated, activation=activation)
    check_both_directions(call | {"eps": 0.5, "zero_centered": True})


@plain_and_gated
@pytest.mark.parametrize("check", [torch.autograd.gradcheck, torch.autograd.gradgradcheck])
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_each_plain_and_gated_activation_against_finite_differences(make, gated, activation, check):
    settings = {"dtype": torch.float64, "options": ["bias"], "activation": activation}
    check_finite_differences(check, make("cpu", 2, 4, 3, gated=gated, **settings))


@pytest.mark.parametrize(
    "shape", [(200, 7, 136), (200, 136, 257), (200, 0, 136), (200, 136, 0), (1, 136, 136)], ids=str
)
def test_odd_and_empty_dimensions(make, device, shape):
    for gated in (False, True):
        check_both_directions(make(device, *shape, gated=gated))


@pytest.mark.parametrize("absent", ["up_bias", "gate_bias"])
def test_one_projection_may_lack_its_bias(make, device, absent):
    check_both_directions(without(make(device, 300), absent))


def test_biases_and_the_norms_parameters_may_be_fp32(make, device, dtype):
    check_both_directions(make(device, 300, dtype=dtype, fp32=VECTORS))


@plain_and_gated
@pytest.mark.parametrize("activation", ["gelu", "gelu_tanh", "silu", "hardswish"])
def test_a_preactivation_below_fp16s_range_has_finite_gradients(make, gated, activation):
    call = make("cpu", norm="rms", dtype=torch.float16, options=(), gated=gated)
    call["x"].abs_()
    call["gate_weight" if gated else "up_weight"][0] = -20000
    grads = gradients(run, call | {"activation": activation}, [torch.ones_like(call["x"])])
    assert all(grad.isfinite().all() for grad in grads)


@pytest.mark.parametrize("options", [(), ["norm_bias"], VECTORS], ids="+".join)
def test_the_down_weight_comes_first_and_no_pass_sums_the_wide_gradients(make, options):
    call = without(make("cpu", 300, options=options), "down_bias")
    backward, upstream = forward(run, call), correlated_upstream(call)
    with OperatorCalls() as calls:
        backward(upstream)
    assert calls.order.index("product") < calls.order.index("linear_activation_backward")
    assert "sum" not in calls.order
    has_use = "bias" in options or ("norm_bias" in options and "add_input" in call)
    assert (calls.named["linear_activation_backward"]["sums_dtype"] is not None) == has_use


def test_where_no_kernel_applies_nothing_more_is_saved_than_by_pytorch(make, monkeypatch):
    set_unsupported(monkeypatch, "no kernel")
    call = make("cpu", 600, 16, 256, norm="rms", dtype=torch.float32, options=["bias"])
    assert explain(call).kernel == "PyTorch operators"

    def saved_bytes(function):
        sizes = {}

        def pack(tensor):
            sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            forward(function, call)
        return sum(sizes.values())

    assert saved_bytes(run) <= saved_bytes(unfused)


@plain_and_gated
@pytest.mark.hopper
def test_with_many_rows_the_derivative_runs_inside_a_gemm(make, gated):
    call = make("cuda", 65536, 256, 256, gated=gated, options=())
    backward, upstream = forward(run, call, ["x"]), correlated_upstream(call)
    kernels = kernels_run(lambda: backward(upstream))
    assert any("gemm_kernel" in each and "ActivationBackward" in each for each in kernels)
    assert not any("elementwise" in each for each in kernels)
