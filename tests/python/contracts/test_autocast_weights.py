"""Under autocast, a weight is cast once for a region."""

import pytest
import torch
from torch import nn

import freenorm
from support.calls import VECTORS, run
from support.gradients import assert_equal

pytestmark = pytest.mark.gpu


def region(dtype=torch.bfloat16):
    return torch.autocast("cuda", dtype)


def test_a_layer_that_is_called_many_times_takes_the_memory_of_pytorchs():
    fused = freenorm.nn.LinearNorm(2048, 2048, norm="layer", device="cuda")
    peaks = []
    for layer in (nn.Sequential(fused.linear, fused.norm), fused) * 2:
        x = torch.randn(16, 2048, device="cuda")
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        with region():
            for _ in range(256):
                x = layer(x)
        x.sum().backward()
        peaks.append(torch.cuda.max_memory_allocated() - before)
    assert peaks[-1] <= peaks[-2]


def test_every_operation_saves_the_same_casts_each_time(operation):
    call = operation.make("cuda", norm="layer", dtype=torch.float32, options=VECTORS)
    weights = [call[name].requires_grad_() for name in call if "weight" in name]
    call["x"] = call["x"].bfloat16().requires_grad_()
    shapes = {weight.shape for weight in weights if weight.dim() == 2}
    saved = []
    with region(), torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        for _ in range(3):
            run(call)
    addresses = {tensor.data_ptr() for tensor in saved if tensor.shape in shapes}
    assert len(addresses) == sum(weight.dim() == 2 for weight in weights)


@pytest.fixture
def layer():
    return freenorm.nn.LinearNorm(64, 64, norm="rms", device="cuda")


@pytest.fixture
def x():
    return torch.randn(8, 64, device="cuda")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("first", ["ours", "pytorchs"])
def test_an_earlier_call_without_gradients_takes_none_away(layer, x, mode, first):
    with region():
        (expected,) = torch.autograd.grad(layer(x)[:, 0].sum(), layer.linear.weight)
    with region():
        with mode():
            (layer if first == "ours" else layer.linear)(x)
        assert_equal(torch.autograd.grad(layer(x)[:, 0].sum(), layer.linear.weight)[0], expected)


def test_an_inner_region_has_its_own_dtype(layer, x):
    with region(torch.float16):
        expected = layer(x)
    with region():
        layer(x)
        with region(torch.float16):
            assert_equal(layer(x), expected)


def test_a_step_inside_a_region_shows(layer, x):
    with region():
        before = layer(x)
        before[:, 0].sum().backward()
        torch.optim.SGD(layer.linear.parameters(), lr=1).step()
        after = layer(x)
    with region():
        assert_equal(after, layer(x))
    assert not torch.equal(before, after)
