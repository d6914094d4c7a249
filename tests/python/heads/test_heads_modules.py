"""The modules that split their results into heads."""

from functools import partial

import pytest
import torch
from torch import nn

import freenorm
from support.baselines import rotated
from support.linear_calls import make_tables
from support.modules import normalize, randomized

JOINED = {"head_dim": 8, "num_heads": (2, 1)}
MODULES = {
    "Linear": partial(freenorm.nn.Linear, 16, 32, **JOINED),
    "NormLinear": partial(freenorm.nn.NormLinear, 16, (16, 8, 8), norm="rms", head_dim=8),
    "LinearNormLinear": partial(freenorm.nn.LinearNormLinear, 16, 24, 32, norm="layer", **JOINED),
    "LinearNormLinear_several": partial(
        freenorm.nn.LinearNormLinear, 16, 24, (16, 8, 8), norm="rms", head_dim=8
    ),
}


def by_children(module, x, rope):
    if isinstance(module, nn.Linear):
        layers = [partial(nn.Linear.forward, module)]
    else:
        is_seam = isinstance(module, freenorm.nn.LinearNormLinear)
        x = normalize(module.norm, module.linear1(x) if is_seam else x)
        last = module.linear2 if is_seam else module.linear
        layers = last if isinstance(last, nn.ModuleList) else [last]
    q, k, v = torch.cat([each(x) for each in layers], -1).unflatten(-1, (4, 8)).split([2, 1, 1], -2)
    return rotated(normalize(module.q_norm, q), rope), rotated(normalize(module.k_norm, k), rope), v


@pytest.mark.parametrize("qk_norm", ["rms", "layer", None])
@pytest.mark.parametrize("name", MODULES)
def test_a_module_computes_what_its_children_would(name, qk_norm):
    module = randomized(MODULES[name](qk_norm=qk_norm))
    x, rope = torch.randn(2, 5, 16), freenorm.RoPE(*make_tables("cpu", 5, 4))
    torch.testing.assert_close(module(x, rope=rope), by_children(module, x, rope))
    assert "head_dim=8" in repr(module)
    affine = ["weight", "bias"][: {"rms": 1, "layer": 2, None: 0}[qk_norm]]
    keys = [key for key in module.state_dict() if "_norm." in key]
    assert keys == [f"{kind}_norm.{each}" for kind in "qk" for each in affine]


@pytest.mark.parametrize("name", MODULES)
def test_the_heads_norms_are_reset_too(name):
    module = randomized(MODULES[name](qk_norm="rms"))
    module.reset_parameters()
    assert module.k_norm.weight.eq(1).all()


def test_from_modules_holds_the_norms_that_it_is_given():
    norm, qkv, first = nn.RMSNorm(16, 1e-6), nn.Linear(16, 32), nn.Linear(16, 16)
    norms = {name: randomized(nn.RMSNorm(8, 0.1)) for name in ("q_norm", "k_norm")}
    apart = [nn.Linear(16, width) for width in (16, 8, 8)]
    x, rope = torch.randn(2, 5, 16), freenorm.RoPE(*make_tables("cpu", 5, 4))
    for module in [
        freenorm.nn.Linear.from_modules(qkv, **JOINED, **norms),
        freenorm.nn.NormLinear.from_modules(norm, *apart, head_dim=8, **norms),
        freenorm.nn.LinearNormLinear.from_modules(first, norm, apart, head_dim=8, **norms),
    ]:
        assert (module.q_norm, module.k_norm) == tuple(norms.values())
        torch.testing.assert_close(module(x, rope=rope), by_children(module, x, rope))


@pytest.mark.parametrize(
    ("kind", "message", "change"),
    [
        (TypeError, "k_norm is a NoneType", {"k_norm": None}),
        (ValueError, "k_norm's width is 4", {"k_norm": nn.RMSNorm(4)}),
        (ValueError, "k_norm has eps 0.5", {"k_norm": nn.RMSNorm(8, 0.5)}),
        (ValueError, "k_norm has norm 'layer'", {"k_norm": nn.LayerNorm(8)}),
        (ValueError, "q_norm is given", {"head_dim": None}),
        (ValueError, "head_dim is 7", {"head_dim": 7}),
        (ValueError, "activation is given", {"activation": "relu"}),
        (ValueError, "dropout is 0.5", {"dropout": 0.5}),
    ],
)
def test_a_mistake_in_a_module_is_named(kind, message, change):
    arguments = {"head_dim": 8, "q_norm": nn.RMSNorm(8), "k_norm": nn.RMSNorm(8)} | change
    with pytest.raises(kind, match=f"^{message}"):
        freenorm.nn.Linear.from_modules(nn.Linear(16, 32), **arguments)


def test_a_module_without_heads_refuses_rope():
    with pytest.raises(ValueError, match=r"^rope is given"):
        freenorm.nn.Linear(16, 8)(torch.zeros(5, 16), rope=freenorm.RoPE(*torch.zeros(2, 5, 4)))
