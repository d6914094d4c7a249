"""The modules RMSNorm and LayerNorm leave small eager calls to PyTorch's own kernels."""

import pytest
import torch

import freenorm
from freenorm import nn
from freenorm.nn import _small_calls
from support.gradients import OperatorCalls
from support.modules import by_children, randomized

WIDTH = 16

on_a_real_gpu = pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])


@pytest.fixture
def gpu(device, monkeypatch, through_the_operators):
    """A CPU stands in for one."""
    if device == "cpu":
        monkeypatch.setattr(torch.Tensor, "is_cuda", property(lambda _: True))
    return device


@pytest.fixture(params=[nn.RMSNorm, nn.LayerNorm])
def make(request, gpu):
    def make(dtype=torch.bfloat16, **options):
        return randomized(request.param(WIDTH, device=gpu, dtype=dtype, **options))

    return make


@pytest.fixture
def x(gpu):
    return torch.randn(3, 5, WIDTH, device=gpu, dtype=torch.bfloat16)


def runs_our_kernel(function, *arguments, **options):
    with OperatorCalls() as calls:
        function(*arguments, **options)
    return "norm" in calls.arguments


@pytest.mark.parametrize("options", [{}, {"eps": 0.5}, {"elementwise_affine": False}], ids=str)
def test_a_small_call_is_pytorchs(make, x, dtype, options):
    module, x = make(dtype, **options), x.to(dtype).requires_grad_()
    assert not runs_our_kernel(module, x)
    assert torch.equal(module(x), by_children(module, x))
    assert "Freenorm" not in module(x).grad_fn.name()


def test_both_kernels_agree_on_either_side_of_the_limit(make, x, monkeypatch):
    module, x = make(), x * 1e-3  # So that eps counts.
    monkeypatch.setattr(_small_calls, "SMALL_ELEMENTS", x.numel())
    assert runs_our_kernel(module, x)
    assert not runs_our_kernel(module, x[1:])
    torch.testing.assert_close(module(x[1:]), module(x)[1:], rtol=2**-6, atol=2**-7)


def test_any_other_call_is_ours(make, x):
    assert runs_our_kernel(make(), x, x)
    assert runs_our_kernel(make(), x, return_sum=True)
    assert runs_our_kernel(make(), x.transpose(0, 1))
    assert runs_our_kernel(make(), x[:0])
    assert runs_our_kernel(make(zero_centered=True), x)
    assert runs_our_kernel(make(torch.float32), x)
    assert runs_our_kernel(freenorm.rms_norm, x)
    assert runs_our_kernel(freenorm.layer_norm, x)


@on_a_real_gpu
def test_under_autocast_the_result_keeps_the_regions_dtype(make, x):
    with torch.autocast("cuda", torch.float16):
        assert make()(x).dtype == torch.float16


@on_a_real_gpu
def test_a_compiled_call_is_ours(make, x):
    targets = []

    def backend(graph, inputs):
        targets.extend(str(node.target) for node in graph.graph.nodes)
        return graph

    torch.compiler.reset()
    torch.compile(make(), backend=backend, fullgraph=True)(x)
    assert "freenorm._norm_chain.default" in targets


@pytest.mark.parametrize(
    ("message", "spoil"),
    [
        ("x is a list", lambda x: [x]),
        ("x is nested or sparse", torch.Tensor.to_sparse),
        ("x is ragged", lambda x: torch.nested.as_nested_tensor([x[0], x[1, :, :8]])),
        (r"x has shape \[\]", torch.Tensor.sum),
        ("weight has shape", lambda x: x[..., :8].contiguous()),
        ("x has dtype", torch.Tensor.long),
    ],
)
@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_an_invalid_input_gets_our_error(make, x, message, spoil):
    with pytest.raises((TypeError, ValueError), match=f"^{message}"):
        make()(spoil(x))


def test_layer_norm_refuses_the_other_16_bit_dtype(gpu, x):
    with pytest.raises(TypeError, match=r"^weight has dtype"):
        nn.LayerNorm(WIDTH, device=gpu, dtype=torch.float16)(x)


def test_an_invalid_module_or_option_gets_our_error(make, x):
    with pytest.raises(ValueError, match=r"^weight is on meta"):
        make().to("meta")(x)
    with pytest.raises(ValueError, match=r"^x's width is 8"):
        make(elementwise_affine=False)(x[..., :8].contiguous())
    with pytest.raises(TypeError, match=r"^return_sum is 0"):
        make()(x, return_sum=0)
    for name, value in [("eps", -1.0), ("eps", True), ("zero_centered", 0)]:
        module = make()
        setattr(module, name, value)
        with pytest.raises((TypeError, ValueError), match=f"^{name} is {value}"):
            module(x)
