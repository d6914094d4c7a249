"""from_modules shares what it can honour, and refuses the rest."""

import pytest
import torch
from torch.nn import LayerNorm, Linear, RMSNorm
from torch.nn.utils.parametrizations import weight_norm
from torch.testing import assert_close

from freenorm import nn
from support.modules import by_children, inputs_for, randomized

# Each takes a norm and some linear layers, and uses as many of those as it needs.
BUILDERS = {
    "NormLinear": lambda norm, a, *_: nn.NormLinear.from_modules(norm, a, activation="relu"),
    "NormLinear_several": lambda norm, *linears: nn.NormLinear.from_modules(norm, *linears),
    "NormLinear_list": lambda norm, a, *_: nn.NormLinear.from_modules(norm, [a]),
    "LinearNorm": lambda norm, a, *_: nn.LinearNorm.from_modules(a, norm),
    "LinearNormLinear": lambda norm, a, b, _: nn.LinearNormLinear.from_modules(a, norm, b),
    "NormMLP": lambda norm, a, b, _: nn.NormMLP.from_modules(norm, a, b, activation="gelu"),
    "NormMLP_gated": lambda norm, a, b, c: nn.NormMLP.from_modules(
        norm, b, c, activation="silu", gate=a
    ),
}
NORM_BUILDERS = {
    "RMSNorm": lambda norm, *_: nn.RMSNorm.from_modules(norm),
    "pre_norm": lambda norm, *_: nn.FlashNormAttention.from_modules(norm, None),
    "post_norm": lambda norm, *_: nn.FlashNormAttention.from_modules(None, norm),
}
with_a_linear = pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
with_a_norm = pytest.mark.parametrize(
    "build", (BUILDERS | NORM_BUILDERS).values(), ids=BUILDERS | NORM_BUILDERS
)


class DoubledLinear(Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class DoubledNorm(RMSNorm):
    def forward(self, x):
        return 2 * super().forward(x)


def linears():
    return [Linear(16, 16), Linear(16, 16, bias=False), Linear(16, 16)]


def check(module):
    inputs = inputs_for(module)
    assert_close(module(*inputs), by_children(module, *inputs), rtol=1e-4, atol=1e-4)


@with_a_norm
@pytest.mark.parametrize("zero_centered", [False, True])
def test_parameters_are_shared_and_nothing_is_changed(build, zero_centered):
    norm = nn.RMSNorm(16, 0.5, zero_centered=True) if zero_centered else RMSNorm(16, 0.5)
    originals = randomized(torch.nn.ModuleList([norm, *linears()])).eval()
    norm.requires_grad_(False)
    random_state = torch.get_rng_state()
    module = build(*originals)
    assert torch.equal(torch.get_rng_state(), random_state)
    assert {norm.weight} <= set(module.parameters()) <= set(originals.parameters())
    assert not module.training
    assert not norm.weight.requires_grad
    check(module)


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}], ids=str)
def test_each_form_of_layer_norm_is_taken(options):
    norm = randomized(LayerNorm(16, 0.5, **options))
    module, x = nn.LayerNorm.from_modules(norm), torch.randn(3, 16)
    assert_close(module(x), norm(x))
    assert list(module.state_dict()) == list(norm.state_dict())
    check(nn.NormLinear.from_modules(norm, Linear(16, 8)))
    check(nn.FlashNormAttention.from_modules(norm, randomized(RMSNorm(16, 0.5))))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64])
def test_an_eps_of_none_is_that_of_pytorch(dtype):
    norm, linear = RMSNorm(16, dtype=dtype), Linear(16, 16, bias=False, dtype=dtype)
    torch.nn.init.eye_(linear.weight)
    x = torch.full((1, 16), 2**-26 if dtype == torch.float64 else 2**-12, dtype=dtype)
    for module in (nn.RMSNorm.from_modules(norm), nn.LinearNorm.from_modules(linear, norm)):
        assert_close(module(x), norm(x))


@with_a_linear
def test_a_parametrized_weight_is_computed_on_every_call(build):
    first, *rest = linears()
    module = build(RMSNorm(16), weight_norm(first), *rest)
    check(randomized(module))


def test_a_parametrized_norm_cannot_lend_its_weight():
    with pytest.raises(TypeError, match=r"^norm\.weight is computed"):
        nn.RMSNorm.from_modules(weight_norm(RMSNorm(16)))


@with_a_norm
@pytest.mark.parametrize(
    ("norm", "error", "message"),
    [
        (
            DoubledNorm(16),
            TypeError,
            "norm is a subclass, DoubledNorm, whose own forward would be skipped",
        ),
        (torch.nn.BatchNorm1d(16), TypeError, "norm is a BatchNorm1d; expected an nn"),
    ],
)
def test_a_norm_that_does_something_else_is_refused(build, norm, error, message):
    with pytest.raises(error, match=message):
        build(norm, *linears())


@pytest.mark.parametrize("name", [*BUILDERS, "pre_norm", "post_norm"])
def test_a_fused_module_refuses_a_norm_over_several_dimensions(name):
    message = r"norm.normalized_shape is \[4, 4\]; expected one dimension"
    with pytest.raises(ValueError, match=message):
        (BUILDERS | NORM_BUILDERS)[name](RMSNorm((4, 4)), *linears())


@with_a_linear
@pytest.mark.parametrize(
    ("linear", "error", "message"),
    [
        (DoubledLinear(16, 16), TypeError, "is a subclass, DoubledLinear, whose own forward"),
        (torch.nn.Identity(), TypeError, "is a Identity; expected an nn.Linear"),
        (Linear(8, 8), ValueError, "_features is 8; expected 16 to match norm"),
    ],
)
def test_a_linear_layer_that_does_not_fit_is_refused(build, linear, error, message):
    with pytest.raises(error, match=message):
        build(RMSNorm(16), linear, *linears()[1:])


@with_a_linear
@pytest.mark.parametrize("index", [0, 1], ids=["norm", "linear"])
@pytest.mark.parametrize(
    "alter",
    [
        lambda child: child.register_forward_hook(print),
        lambda child: child.register_forward_pre_hook(print),
        lambda child: child.register_full_backward_hook(print),
        lambda child: child.register_full_backward_pre_hook(print),
        lambda child: setattr(child, "forward", print),
    ],
)
def test_hooks_are_refused_whether_they_come_before_or_after(build, index, alter):
    children = [RMSNorm(16), *linears()]
    module = build(*children)
    alter(children[index])
    with pytest.raises(ValueError, match="would be skipped"):
        build(*children)
    with pytest.raises(ValueError, match="would be skipped"):
        module(torch.randn(3, 16))


def test_a_child_that_is_replaced_by_an_adapter_is_refused():
    module = nn.LinearNorm(16, 16, norm="rms")
    module.linear = DoubledLinear(16, 16)
    with pytest.raises(TypeError, match=r"^linear is a subclass, DoubledLinear"):
        module(torch.randn(3, 16))


@pytest.mark.parametrize(
    ("post_norm", "message"),
    [
        (RMSNorm(16), "post_norm.eps is None; expected 1e-05"),
        (RMSNorm(8, 1e-5), "post_norm's width is 8; expected 16"),
        (LayerNorm(16), "post_norm is a LayerNorm; expected an nn.RMSNorm"),
    ],
)
def test_attention_refuses_norms_that_its_kernel_cannot_pair(post_norm, message):
    with pytest.raises((TypeError, ValueError), match=message):
        nn.FlashNormAttention.from_modules(LayerNorm(16), post_norm)
