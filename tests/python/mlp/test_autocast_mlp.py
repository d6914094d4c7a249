"""Under autocast, `norm_mlp` and `NormMLP` keep an fp32 residual stream in fp32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import freenorm
from support.backend import perturb_vectors
from support.baselines import ERROR_ALLOWANCE
from support.mlp import plain_and_gated
from support.paths import set_unsupported

WIDTH, HIDDEN = 64, 136
# With many rows, the norm's backward pass runs in the GEMM.
FEW_ROWS, MANY_ROWS = 48, 320


@pytest.fixture(
    params=["cpu", "cpu_operators", pytest.param("cuda", marks=pytest.mark.gpu)], name="device"
)
def _route(request, monkeypatch):
    if request.param == "cpu_operators":
        set_unsupported(monkeypatch, None)
    return request.param.removesuffix("_operators")


def make_layers(device, count, norm="layer", gated=False, **settings):
    settings |= {"norm": norm, "activation": "silu", "gated": gated, "device": device}
    layers = (freenorm.nn.NormMLP(WIDTH, HIDDEN, **settings) for _ in range(count))
    return perturb_vectors(nn.Sequential(*layers))


def fused(layers, x):
    return layers(x)


def unfused(layers, x):
    for layer in layers:
        norm = layer.norm
        if isinstance(norm, nn.LayerNorm):
            n = F.layer_norm(x, [WIDTH], norm.weight, norm.bias, norm.eps)
        else:
            n = F.rms_norm(x, [WIDTH], norm.weight, norm.eps)
        up = layer.up(n)
        x = x + layer.down(F.silu(up) if layer.gate is None else F.silu(layer.gate(n)) * up)
    return x


def what_the_layers_add(function, layers, x, upstream, region=None):
    """To the stream and to its gradient, and then the parameters' gradients."""
    x = x.detach().requires_grad_()
    with torch.autocast(x.device.type, region, enabled=region is not None):
        y = function(layers, x)
    assert y.dtype == x.dtype
    grad_x, *grads = torch.autograd.grad(y, [x, *layers.parameters()], upstream)
    return [y.double() - x, grad_x.double() - upstream, *grads]


def assert_as_accurate_as_pytorch(function, layers, x, region):
    upstream = torch.randn_like(x)
    wide = copy.deepcopy(layers).double()
    exacts = what_the_layers_add(unfused, wide, x.double(), upstream.double())
    errors = []
    for each in (function, unfused):
        found = what_the_layers_add(each, layers, x, upstream, region)
        squares = torch.stack([(a - b).square().sum() for a, b in zip(found, exacts, strict=True)])
        # A short vector can round luckily, so each kind of parameter is taken over all layers.
        errors.append(torch.cat([squares[:2], squares[2:].view(len(layers), -1).sum(0)]).sqrt())
    assert errors[0].isfinite().all()
    assert (errors[0] <= ERROR_ALLOWANCE * errors[1]).all(), errors[0] / errors[1]


@pytest.mark.parametrize("m", [FEW_ROWS, MANY_ROWS])
@pytest.mark.parametrize(("norm", "gated"), [("layer", False), ("rms", True)])
def test_twelve_layers_are_as_accurate_as_pytorchs(device, dtype, norm, gated, m):
    x = 30 * torch.randn(m, WIDTH, device=device)
    assert_as_accurate_as_pytorch(fused, make_layers(device, 12, norm, gated), x, dtype)


def test_compiled_layers_are_too(device):
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(fused, fullgraph=True, backend=backend)
    x = 30 * torch.randn(MANY_ROWS, WIDTH, device=device)
    assert_as_accurate_as_pytorch(compiled, make_layers(device, 2), x, torch.bfloat16)


@pytest.mark.parametrize("m", [FEW_ROWS, MANY_ROWS])
def test_a_value_beyond_fp16s_range_stays_finite(device, norm, m):
    x = torch.randn(m, WIDTH, device=device)
    x[3, 5] = 70000
    layers = make_layers(device, 2, norm)
    found = what_the_layers_add(fused, layers, x, torch.randn_like(x), torch.float16)
    assert all(each.isfinite().all() for each in found)
    assert found[0].abs().max() < 100


@pytest.mark.parametrize("x_dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("add_input", [True, False])
def test_the_sum_is_promoted_as_in_pytorch(device, dtype, x_dtype, add_input):
    x = torch.randn(WIDTH, 5, 3, device=device).to(x_dtype).permute(2, 1, 0).requires_grad_()
    with torch.autocast(device, dtype):
        y = make_layers(device, 1, add_input=add_input)(x)
    assert y.dtype == (torch.promote_types(x_dtype, dtype) if add_input else dtype)
    assert y.is_contiguous()
    assert torch.autograd.grad(y.sum(), x)[0].isfinite().all()


class StreamPasses(TorchDispatchMode):
    """Names each operator that reads one of these tensors."""

    def __init__(self, *tensors):
        super().__init__()
        self.addresses = {each.data_ptr() for each in tensors}
        self.names, self.last_result = [], None

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        tensors = [each for each in tree_leaves(args) if isinstance(each, torch.Tensor)]
        result = operator(*args, **kwargs or {})
        if any(each.data_ptr() in self.addresses for each in tensors) and not operator.is_view:
            self.names.append(operator.overloadpacket.__name__.strip("_"))
            self.last_result = result
        return result


@plain_and_gated
@pytest.mark.usefixtures("through_the_operators")
def test_backward_casts_the_gradient_once_and_adds_it_in_the_gemm(gated):
    x = torch.randn(MANY_ROWS, WIDTH, requires_grad=True)
    layers = make_layers("cpu", 1, gated=gated)
    with torch.autocast("cpu", torch.bfloat16):
        y = layers(x)
    assert y.grad_fn.name() == "FreenormNormMlpBackward"
    upstream = torch.randn_like(y)
    with StreamPasses(x, upstream) as passes:
        grad_x, *_ = torch.autograd.grad(y, [x, *layers.parameters()], upstream)
    assert passes.names == ["sum_backward", "norm", "linear_norm_backward"]
    assert passes.last_result.data_ptr() == grad_x.data_ptr()
