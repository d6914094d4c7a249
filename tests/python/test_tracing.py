"""torch.compile, torch.export and fake tensors."""

import pytest
import torch

import freenorm
from freenorm import _library
from support import EVERYTHING, VECTORS, folded, make_call, make_pre_norm_call, map_tensors, run


@pytest.fixture(
    params=["cpu", "cpu_operators", pytest.param("cuda", marks=pytest.mark.gpu)], name="device"
)
def _route(request, monkeypatch):
    torch.compiler.reset()
    if request.param == "cpu_operators":
        monkeypatch.setattr(_library, "obstacle", lambda x, dtype: None)
    return request.param.removesuffix("_operators")


def block(x, weight, bias, norm_weight, norm_bias, norm):
    y, h = freenorm.linear_norm(
        x.transpose(0, 1),
        weight,
        bias,
        norm=norm,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        return_sum=True,
    )
    square = torch.cat([weight] * 4, dim=1)
    q, k = freenorm.norm_linear(
        h, [square, -square], [None, bias], norm=norm, norm_weight=norm_weight, activation="silu"
    )
    return freenorm.rms_norm(y, norm_weight, residual=h), freenorm.layer_norm(h), q, k


def results_and_gradients(function, call):
    leaves = map_tensors(lambda tensor: tensor.detach().requires_grad_(), call)
    results = function(**leaves)
    upstream = [torch.linspace(-1, 2, 256).to(result).expand_as(result) for result in results]
    tensors = [leaves[name] for name in ("x", "weight", *VECTORS)]
    return *results, *torch.autograd.grad(results, tensors, upstream)


def assert_alike(compiled, eager):
    for got, expected in zip(compiled, eager, strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert (got - expected).float().norm() <= 0.02 * expected.float().norm()


def test_one_graph_with_dynamic_rows(device):
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend=backend)
    for m in (128, 257, 1, 0):
        call = make_call(device, 2 * m, 64, norm="layer", options=VECTORS)
        call["x"] = call["x"].view(m, 2, 64)
        with torch._dynamo.config.patch(error_on_recompile=m == 257):
            got = results_and_gradients(compiled, call)
        expected = results_and_gradients(block, call)
        assert_alike(got, expected)
        if m > 1:
            assert [t.stride() for t in got[:2]] == [t.stride() for t in expected[:2]]


def test_autocast_traces(device):
    call = make_call(device, 6, 64, norm="rms", dtype=torch.float32, options=VECTORS)
    call["x"] = call["x"].view(3, 2, 64)
    compiled = torch.compile(block, fullgraph=True, backend="aot_eager")
    with torch.autocast(device, torch.float16):
        assert_alike(compiled(**call), block(**call))


def test_folded_weights_trace(device):
    call = folded(make_pre_norm_call(device, n=(64, 32), norm="layer", options=VECTORS))
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_alike(compiled(call), run(call))


@pytest.mark.parametrize("make", [make_call, make_pre_norm_call])
def test_export(device, make):
    call = make(device, norm="rms", options=EVERYTHING if make is make_call else VECTORS)

    class Layer(torch.nn.Module):
        def forward(self, x):
            return run(call | {"x": x})

    program = torch.export.export(Layer(), (call["x"],))
    assert_alike(program.module()(call["x"]), run(call))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_operators_pass_opcheck(device):
    call = make_call(device, 8, 16, 16, norm="rms", options=EVERYTHING[:-1], fp32=["residual"])
    del call["norm"]
    x, weight, bias, gain, shift, residual, post = (t.requires_grad_() for t in call.values())
    options = (True, 1e-5, False, True)
    checks = {
        torch.ops.freenorm._linear_norm.default: (
            x,
            weight,
            bias,
            gain,
            shift,
            residual,
            post,
            *options,
            (),
        ),
        torch.ops.freenorm._norm_linear.default: (
            x,
            [weight, weight[:8].detach()],
            [bias, bias.new_empty(0)],
            gain,
            shift,
            *options[:3],
            4,
            False,
            (),
        ),
        torch.ops.freenorm._norm.default: (x, gain, None, residual, *options, torch.bfloat16),
    }
    for operator, arguments in checks.items():
        assert set(torch.library.opcheck(operator, arguments).values()) == {"SUCCESS"}


def test_meta_tensors_give_shapes():
    call = make_call("meta", 5, 16, 24, norm="rms", options=EVERYTHING, fp32=["residual"])
    results = freenorm.linear_norm(**call)
    assert [(*t.shape, t.dtype) for t in results] == [
        (5, 24, torch.bfloat16),
        (5, 24, torch.float32),
    ]
