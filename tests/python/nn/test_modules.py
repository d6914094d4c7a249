"""freenorm.nn as PyTorch modules: built, trained, copied, saved and compiled."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

import freenorm
from freenorm import nn
from support.baselines import assert_accurate
from support.calls import as_tuple
from support.modules import CASES, by_children, inputs_for, randomized

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "modules_format_1.pt"
LATER_THAN_FORMAT_1 = {"Linear", "MLP", "MLPNorm", "SandwichMLP"}

pytestmark = pytest.mark.usefixtures("through_the_operators")


@pytest.fixture(params=CASES)
def make(request):
    return CASES[request.param]


def results_and_gradients(function, module, inputs):
    results = as_tuple(function(*inputs))
    loss = sum(result.sin().sum() for result in results)
    return *results, *torch.autograd.grad(loss, [*inputs, *module.parameters()])


def test_a_module_computes_what_its_children_would(make):
    module = randomized(make(dtype=torch.float64))
    inputs = inputs_for(module, dtype=torch.float64, requires_grad=True)
    expected = results_and_gradients(lambda *args: by_children(module, *args), module, inputs)
    assert_close(results_and_gradients(module, module, inputs), expected)


def test_a_module_in_16_bits_matches_fp64(make, device, dtype):
    module = randomized(make(device=device, dtype=dtype))
    inputs = inputs_for(module, device=device, dtype=dtype)
    # Here every call reaches the operators, whose GPU kernels take no fp64.
    wide = [each.to("cpu", torch.float64) for each in (copy.deepcopy(module), *inputs)]
    exact = tuple(each.to(device) for each in as_tuple(by_children(*wide)))
    results = module(*inputs), exact, by_children(module, *inputs)
    assert_accurate(*map(as_tuple, results))


def test_a_state_dict_of_format_1_loads_and_gives_its_output():
    saved = torch.load(FORMAT_1, weights_only=True)
    assert {type(CASES[name]()).__name__ for name in saved} == set(nn.__all__) - LATER_THAN_FORMAT_1
    for name, case in saved.items():
        module = CASES[name]()
        module.load_state_dict(case["state_dict"])
        # An optimizer's state finds its parameters by their order.
        assert list(dict(module.named_parameters())) == list(case["state_dict"])
        assert_close(module(*case["inputs"]), case["output"], rtol=1e-4, atol=1e-4)


def test_a_module_made_on_the_meta_device_resets_to_a_new_one(make):
    module = make(device="meta", dtype=torch.float64)
    assert all(each.is_meta and each.dtype == torch.float64 for each in module.parameters())
    randomized(module.to_empty(device="cpu"))
    torch.manual_seed(1)
    module.reset_parameters()
    torch.manual_seed(1)
    assert_close(module.state_dict(), make(dtype=torch.float64).state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_is_equal_and_has_its_own_parameters(make, clone):
    module = randomized(make())
    other, inputs = clone(module), inputs_for(module)
    assert_close(other(*inputs), module(*inputs), rtol=0, atol=0)
    assert repr(other) == repr(module)
    assert not set(other.parameters()) & set(module.parameters())


def test_a_module_traces_whole(make):
    torch.compiler.reset()
    module = randomized(make())
    inputs = inputs_for(module)
    compiled = torch.compile(module, fullgraph=True, dynamic=True, backend="eager")
    assert_close(compiled(*inputs), module(*inputs))


@pytest.mark.parametrize("kind", [nn.RMSNorm, nn.LayerNorm])
def test_a_zero_centered_norm_starts_with_a_gain_of_one(kind):
    module, x = kind(16, zero_centered=True), torch.randn(3, 16)
    assert_close(module(x), kind(16)(x))
    assert "zero_centered=True" in repr(module)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "LinearNorm", "LinearNormLinear"])
def test_a_residual_is_added_and_the_sum_returned(name):
    module, x = CASES[name](), torch.randn(3, 16)
    term = next(module.children(), torch.nn.Identity())(x)
    residual = torch.randn_like(term)
    assert_close(module(x, residual, return_sum=True)[1], term + residual)


def test_a_post_residual_is_added():
    module, x, after = CASES["LinearNorm"](), torch.randn(3, 16), torch.randn(3, 8)
    assert_close(module(x, post_residual=after), module(x) + after)


def test_attention_passes_on_its_options_and_the_offsets():
    options = {"activation": "softmax", "scale": 0.5, "causal": True, "window": (1, -1)}
    options |= {"pre_norm": "rms", "post_norm": None, "outer_residual": False, "eps": 0.25}
    module = nn.FlashNormAttention(16, **options, elementwise_affine=False)
    offsets = torch.tensor([0, 2, 7])
    layout = {"cu_seqlens_q": offsets, "cu_seqlens_k": offsets, "max_seqlen_k": 5}
    inputs = torch.randn(3, 7, 2, 8)
    expected = freenorm.flash_norm_attention(*inputs, **layout, **options)
    assert_close(module(*inputs, **layout), expected)
    assert "window=(1, -1)" in repr(module)


@pytest.mark.parametrize("name", ["RMSNorm", "LayerNorm", "FlashNormAttention"])
def test_a_norm_without_parameters_still_checks_the_width(name):
    module = CASES[name](elementwise_affine=False)
    with pytest.raises(ValueError, match=r"width is \d+; expected 16"):
        module(*(each[..., :4] for each in inputs_for(module)))


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("normalized_shape", lambda: nn.LayerNorm(())),
        ("normalized_shape", lambda: nn.RMSNorm((4, 4.0))),
        ("eps", lambda: nn.RMSNorm(4, -1.0)),
        ("zero_centered", lambda: nn.RMSNorm(4, elementwise_affine=False, zero_centered=True)),
        ("norm", lambda: nn.LinearNorm(4, 4, norm="batch")),
        ("in_features", lambda: nn.LinearNorm(4.0, 4, norm="rms")),
        ("out_features", lambda: nn.NormLinear(4, [], norm="rms")),
        ("bias", lambda: nn.NormLinear(4, 4, 4, norm="rms")),
        ("activation", lambda: nn.NormLinear(4, 4, norm="rms", activation=torch.nn.GELU())),
        ("hidden_features", lambda: nn.LinearNormLinear(4, -1, 4, norm="rms")),
        ("out_features", lambda: nn.NormMLP(4, 8, 2, norm="rms", activation="relu")),
        ("hidden_features", lambda: nn.MLPNorm(4, -8, norm="rms", activation="relu")),
        ("gated", lambda: nn.SandwichMLP(4, 8, norm="rms", activation="relu", gated=1)),
        ("post_norm", lambda: nn.FlashNormAttention(4, post_norm="layer")),
        ("window", lambda: nn.FlashNormAttention(4, window=3)),
    ],
)
def test_an_invalid_constructor_call_names_the_argument(name, make):
    with pytest.raises((TypeError, ValueError), match=f"^{name} is"):
        make()


def test_a_property_in_front_of_a_parameter_is_honoured(make):
    """Sharding wrappers keep a shard in `_parameters`, and gather it in such a property."""
    module, doubled = randomized(make()), make()
    state = module.state_dict()
    doubled.load_state_dict({key: it * (1 + key.endswith("weight")) for key, it in state.items()})
    for each in module.modules():
        if "weight" in each._parameters:
            gather = property(lambda self: 2 * self._parameters["weight"])
            each.__class__ = type("Sharded", (type(each),), {"weight": gather})
    inputs = inputs_for(module)
    assert_close(module(*inputs), doubled(*inputs))


def test_a_child_that_is_not_registered_is_still_used():
    module, x = randomized(CASES["NormMLP_gated"]()), torch.randn(3, 16)
    expected = module(x)
    module.__dict__["gate"] = module._modules.pop("gate")
    assert_close(module(x), expected)


@pytest.mark.parametrize("name", ["NormLinear", "NormMLP", "SandwichMLP"])
def test_an_input_of_another_width_is_named_as_the_cause(name):
    with pytest.raises(ValueError, match=r"expected \[out, 3\] to match x"):
        CASES[name]()(torch.randn(2, 3))
