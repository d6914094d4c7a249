"""Runs an MLP's three GEMMs and an activation's backward pass, and compares them with fp64.

Each has a maker of calls, a function that runs one, and a baseline of PyTorch operators.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch

from freenorm import _plan
from freenorm._calls import activations
from freenorm._calls.checks import Operands
from freenorm._calls.links import NormLinear
from freenorm._calls.stages import NO_NORM, Layer, Linears, Norm
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator
from support.baselines import ACTIVATIONS, assert_accurate, projected, unfused_hidden
from support.calls import make_call, map_tensors, without
from support.linear_calls import make_norm_mlp_call
from support.paths import CPU, UNFUSED, Path, on_hopper, poison_free_memory

BACKWARD_PATHS = [CPU, UNFUSED, on_hopper(Path("fused", (128, 256)), "fused")]

plain_and_gated = pytest.mark.parametrize("gated", [False, True], ids=["plain", "gated"])


def request_of(path):
    with path.forced():
        return _plan.request


class Subject(NamedTuple):
    operator: NativeOperator
    make: Callable[..., dict]
    arguments: Callable[[dict, tuple], tuple]  # From a call and a request.
    unfused: Callable[[dict], tuple]

    def launch(self, arguments):
        return [each for results in self.operator(*arguments) for each in results]

    def run(self, path, call):
        arguments = self.arguments(call, request_of(path))
        if path.device == "cuda":
            is_ours = path.name != "fastest" and (path.name != "unfused" or any(path.tile))
            if is_ours and arguments[0].numel() > 0:
                assert "cuBLASLt" not in self.operator.plan(*arguments).kernel
            poison_free_memory()
        return self.launch(arguments)

    def check(self, path, call):
        results = self.run(path, call)
        exact = self.unfused(map_tensors(torch.Tensor.double, call))
        assert_accurate(results, exact, self.unfused(call))
        return results


def _index(call):
    return activations.NAMES.index(call["activation"])


def _make_hidden(device, m, k, n, *, norm=None, keeps=True, options=(), **settings):
    """With no `norm`, it does not normalize."""
    call = make_norm_mlp_call(device, m, k, n, norm=norm, options=options, **settings)
    if norm is None:
        call = without(call, "add_input", "norm_weight", "norm_bias", "zero_centered")
    return call | {"keeps": keeps}


def _linears(call, *roles):
    roles = [role for role in roles if f"{role}_weight" in call]
    layers = [Layer(call[f"{role}_weight"], call.get(f"{role}_bias")) for role in roles]
    return Linears.checked(Operands(layers[0].weight), call["x"].shape[-1], *layers)


def _hidden_arguments(call, request):
    norm = Norm(
        call.get("norm_weight"),
        call.get("norm_bias"),
        is_present=True,
        subtracts_mean=call["norm"] == "layer",
        eps=1e-5,
        zero_centered="zero_centered" in call,
    )
    linears = _linears(call, "up", "gate")
    norm = norm if call["norm"] else NO_NORM
    link = NormLinear(linears, [], norm, _index(call), is_gated="gate_weight" in call)
    return call["x"], link, request, call["keeps"]


def _unfused_hidden(call):
    return unfused_hidden(call)[: None if call["keeps"] else 1]


def _make_down(device, m, k, n, *, options=(), **settings):
    call = make_call(device, m, k, n, norm=None, options=(*options, "residual"), **settings)
    return call | {f"down_{name}": call.pop(name) for name in ("weight", "bias") if name in call}


def _down_arguments(call, request):
    return (
        call["x"],
        NormLinear(_linears(call, "down"), [], residual=call["residual"]),
        request,
        False,
    )


def _unfused_down(call):
    return ((projected(call, "down", call["x"]) + call["residual"]).to(call["x"].dtype),)


def _make_backward(
    device, m, k, n, *, gated, activation, sums=True, dtype=torch.bfloat16, options=()
):
    """K is the depth of the GEMM: the width of the MLP's output."""
    weight = (torch.randn(k, n, device=device) * max(k, 1) ** -0.5).to(dtype)
    call = {
        "x": (0.25 + torch.randn(m, k, device=device)).to(dtype),
        "weight": weight.T.contiguous().T if "transposed" in options else weight,
    }
    for name in ("up", "gate")[: 1 + gated]:
        call[name] = (2 * torch.randn(m, n, device=device)).to(dtype)
    return call | {"activation": activation, "sums": sums}


def _backward_arguments(call, request):
    inputs = [call[name] for name in ("up", "gate") if name in call]
    sums_dtype = torch.float32 if call["sums"] else None
    return call["x"], call["weight"], inputs, _index(call), request, sums_dtype


def _unfused_backward(call):
    up, *gate = leaves = [
        call[name].detach().requires_grad_() for name in ("up", "gate") if name in call
    ]
    activation = ACTIVATIONS[call["activation"]]
    hidden = activation(*gate) * up if gate else activation(up)
    upstream = call["x"] @ call["weight"] if "weight" in call else call["x"]
    grads = torch.autograd.grad(hidden, leaves, upstream)
    wide = torch.promote_types(up.dtype, torch.float32)
    return *grads, *[grad.sum(0, dtype=wide) for grad in grads if call["sums"]]


def _make_activation_backward(device, m, n, *, masked=False, **settings):
    """There is no GEMM. If it is `masked`, the operator gets only the signs of "up"."""
    call = without(_make_backward(device, m, 0, n, **settings), "weight")
    return call | {"x": 0.25 + torch.randn_like(call["up"]), "masked": masked}


def _activation_backward_arguments(call, request):
    grad, _, inputs, activation, _, sums_dtype = _backward_arguments(
        call | {"weight": None}, request
    )
    return grad, [call["up"] <= 0] if call["masked"] else inputs, activation, sums_dtype


HIDDEN = Subject(operators.norm_linear, _make_hidden, _hidden_arguments, _unfused_hidden)
DOWN = Subject(operators.norm_linear, _make_down, _down_arguments, _unfused_down)
BACKWARD = Subject(
    operators.linear_activation_backward, _make_backward, _backward_arguments, _unfused_backward
)
ACTIVATION_BACKWARD = Subject(
    operators.activation_backward,
    _make_activation_backward,
    _activation_backward_arguments,
    _unfused_backward,
)
