"""The modules pass a block's options on to their functions."""

from functools import partial

import pytest
import torch
from torch.testing import assert_close

import freenorm
from freenorm import nn
from support.modules import randomized

pytestmark = pytest.mark.usefixtures("through_the_operators")

N = 16
MLP = {"activation": "silu", "joined": "up_gate"}
BRANCHED = {"norm": "layer", "branch_norm": "rms"}
MODULES = {
    freenorm.linear: partial(nn.Linear, N, N),
    freenorm.mlp: partial(nn.MLP, N, 8, **MLP),
    freenorm.linear_norm: partial(nn.LinearNorm, N, N, **BRANCHED),
    freenorm.linear_norm_linear: partial(nn.LinearNormLinear, N, N, N, **BRANCHED),
    freenorm.mlp_norm: partial(nn.MLPNorm, N, 8, **MLP, **BRANCHED),
    freenorm.norm_mlp: partial(nn.NormMLP, N, 8, norm="layer", **MLP),
    freenorm.sandwich_mlp: partial(nn.SandwichMLP, N, 8, norm="layer", **MLP),
    freenorm.rms_norm: partial(nn.RMSNorm, N, 1e-5, branch_norm="rms"),
    freenorm.layer_norm: partial(nn.LayerNorm, N, branch_norm="rms"),
}
NORMS = (freenorm.rms_norm, freenorm.layer_norm)
WITH_NORMS = {it: MODULES[it] for it in MODULES if it not in (freenorm.linear, freenorm.mlp)}
WITH_NORMS[freenorm.norm_linear] = partial(nn.NormLinear, N, N, norm="layer")


def each_of(modules):
    return pytest.mark.parametrize("function", modules, ids=lambda it: it.__name__)


def arguments_of(make, module):
    """The function's arguments for a module's parameters, and for its constructor's keywords."""
    arguments = dict(make.keywords)
    for key, parameter in module.named_parameters():
        child, _, role = key.rpartition(".")
        is_layer = child.startswith("linear") or not child
        arguments[role + child.removeprefix("linear") if is_layer else f"{child}_{role}"] = (
            parameter
        )
    return arguments


def seeded(function, *args, **kwargs):
    torch.manual_seed(1)
    return function(*args, **kwargs)


@each_of(MODULES)
def test_the_branch_has_dropout_only_in_training(function):
    module = randomized(MODULES[function](dropout=0.5))
    x, scale = torch.randn(2, 5, N), torch.randn(2, 1, N)
    call = partial(function, x, branch_scale=scale, **arguments_of(MODULES[function], module))
    assert_close(seeded(module, x, branch_scale=scale), seeded(call, dropout=0.5))
    assert_close(module.eval()(x, branch_scale=scale), call())
    assert "dropout=0.5" in repr(module)
    with pytest.raises(ValueError, match=r"^dropout is 2"):
        MODULES[function](dropout=2)


@each_of(WITH_NORMS)
def test_a_norm_without_parameters_takes_adalns(function):
    make = WITH_NORMS[function]
    module, x = randomized(make(elementwise_affine=False)), torch.randn(2, 5, N)
    prefix = "" if function in NORMS else "norm_"
    roles = ["weight"] if function is freenorm.rms_norm else ["weight", "bias"]
    affine = {prefix + role: torch.randn(2, 1, N) for role in roles} | {"zero_centered": True}
    assert_close(module(x, **affine), function(x, **arguments_of(make, module), **affine))
    with pytest.raises(ValueError, match=f"^{prefix}weight is given; expected None"):
        make()(x, **{f"{prefix}weight": x})
    with pytest.raises(ValueError, match=r"^zero_centered is True; expected False"):
        module(x, zero_centered=True)
    with pytest.raises(TypeError, match="unexpected keyword argument 'eps'"):
        module(x, eps=1.0)


@each_of([freenorm.linear_norm, freenorm.mlp_norm, *NORMS])
def test_the_unrounded_output_comes_last(function):
    x = torch.randn(2, 5, N)
    with torch.autocast("cpu", torch.bfloat16):
        output, total, wide = MODULES[function]()(x, x, return_sum=True, return_fp32=True)
    assert (total.dtype, wide.dtype) == (torch.float32, torch.float32)
    assert torch.equal(output, wide.bfloat16())


def test_a_norm_over_several_dimensions_has_a_branch_of_that_shape():
    module = randomized(nn.LayerNorm((4, 4), branch_norm="rms"))
    x, scale = torch.randn(3, 4, 4), torch.randn(4, 4)
    term = torch.nn.RMSNorm.forward(module.branch_norm, x) * scale
    expected = torch.nn.LayerNorm.forward(module, term)
    assert_close(module(x, branch_scale=scale, return_fp32=True), (expected, expected))


def test_from_modules_takes_the_options():
    up, down, norm = torch.nn.Linear(N, N), torch.nn.Linear(8, N), torch.nn.LayerNorm(N)
    branch_norm, x = randomized(torch.nn.RMSNorm(N, 1e-5)), torch.randn(3, N)
    of_mlp, branched = MLP | {"dropout": 0.5}, {"dropout": 0.5, "branch_norm": branch_norm}
    for function, module in {
        freenorm.linear: nn.Linear.from_modules(up, dropout=0.5),
        freenorm.mlp: nn.MLP.from_modules(up, down, **of_mlp),
        freenorm.linear_norm: nn.LinearNorm.from_modules(up, norm, **branched),
        freenorm.linear_norm_linear: nn.LinearNormLinear.from_modules(
            up, norm, torch.nn.Linear(N, N), **branched
        ),
        freenorm.mlp_norm: nn.MLPNorm.from_modules(up, down, norm, **of_mlp | branched),
        freenorm.norm_mlp: nn.NormMLP.from_modules(norm, up, down, **of_mlp),
        freenorm.sandwich_mlp: nn.SandwichMLP.from_modules(norm, up, down, norm, **of_mlp),
    }.items():
        made = MODULES[function](dropout=0.5)
        made.load_state_dict(module.state_dict())
        assert_close(seeded(module, x), seeded(made, x))
        assert any(each is up.weight for each in module.parameters())


def test_a_linear_has_the_keys_and_the_result_of_pytorchs():
    theirs, ours, x = torch.nn.Linear(N, 8), nn.Linear(N, 8), torch.randn(3, N)
    ours.load_state_dict(theirs.state_dict())
    assert_close(ours(x, x[:, :8]), theirs(x) + x[:, :8])
    assert nn.Linear.from_modules(torch.nn.Linear(N, 8, bias=False)).bias is None


def linear(outputs=N):
    return torch.nn.Linear(N, outputs)


@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("dropout", lambda: nn.Linear(4, 4, activation="relu", dropout=0.1)),
        ("joined", lambda: nn.MLP(4, 4, activation="relu", joined=True)),
        ("branch_norm", lambda: nn.LinearNorm(4, 4, norm="rms", branch_norm="batch")),
        ("branch_norm", lambda: nn.RMSNorm(4, branch_norm=True)),
        ("gate", lambda: nn.MLP.from_modules(linear(), linear(), gate=linear(), **MLP)),
        ("up.out_features", lambda: nn.MLP.from_modules(linear(), linear(), **MLP)),
        ("norm", lambda: nn.LinearNorm.from_modules(linear(), nn.RMSNorm(N, dropout=0.1))),
        *[
            (
                "branch_norm",
                partial(nn.LinearNorm.from_modules, linear(), nn.LayerNorm(N), branch_norm=it),
            )
            for it in (nn.LayerNorm(8), nn.LayerNorm(N, 1.0), nn.LayerNorm(N, zero_centered=True))
        ],
    ],
)
def test_an_invalid_option_is_named(name, make):
    with pytest.raises(ValueError, match=f"^{name}[ ']"):
        make()
