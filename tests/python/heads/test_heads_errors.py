"""A wrong argument of the heads is named."""

import re

import pytest
import torch

import freenorm
from freenorm import QKNorm, RoPE

X, WEIGHT, TABLE = torch.zeros(2, 5, 16), torch.zeros(32, 16), torch.zeros(5, 4)
POSITIONS = torch.zeros(5, dtype=torch.int64)
VALUE_ERRORS = [
    ("head_dim is 7", {"head_dim": 7}),
    ("head_dim is 0", {"head_dim": 0}),
    ("head_dim is 4098", {"head_dim": 4098}),
    ("weight has shape [32, 16]", {"head_dim": 6}),
    ("weight[1] has shape [4, 16]", {"weight": [WEIGHT, WEIGHT[:4]]}),
    ("weight has 4 entries", {"weight": [WEIGHT] * 4}),
    ("weight has 2 entries", {"weight": [WEIGHT] * 2, "num_heads": (1, 1)}),
    ("weight has no rows", {"weight": WEIGHT[:0]}),
    ("num_heads is (3, 2)", {"num_heads": (3, 2)}),
    ("num_heads is (-1, 2)", {"num_heads": (-1, 2)}),
    ("num_heads is given", {"head_dim": None, "num_heads": (1, 1)}),
    ("qk_norm is given", {"head_dim": None, "qk_norm": QKNorm("rms")}),
    ("rope is given", {"head_dim": None, "rope": RoPE(TABLE, TABLE)}),
    ("activation is given", {"activation": "relu"}),
    ("qk_norm.kind is 'l2'", {"qk_norm": QKNorm("l2")}),
    ("qk_norm.eps is -1", {"qk_norm": QKNorm("rms", eps=-1)}),
    ("qk_norm.k_weight has shape [4, 8]", {"qk_norm": QKNorm("rms", None, torch.ones(4, 8))}),
    ("qk_norm.q_bias is on meta", {"qk_norm": QKNorm("rms", q_bias=torch.ones(8, device="meta"))}),
    ("rope.dim is 10", {"rope": RoPE(TABLE, TABLE, dim=10)}),
    ("rope.cos has shape [5, 4]; expected a last", {"rope": RoPE(TABLE, TABLE, dim=6)}),
    ("rope.cos has shape []", {"rope": RoPE(TABLE[0, 0], TABLE[0, 0])}),
    ("rope.sin has shape [4, 4]", {"rope": RoPE(TABLE, TABLE[:4])}),
    ("rope.cos has shape [4, 4]; expected leading", {"rope": RoPE(TABLE[:4], TABLE[:4])}),
    ("rope.cos has shape [3, 2, 5, 4]", {"rope": RoPE(*torch.zeros(2, 3, 2, 5, 4))}),
    ("rope.cos has shape [1, 5, 4]", {"rope": RoPE(TABLE[None], TABLE[None], POSITIONS)}),
    ("rope.cos has shape [0, 4]", {"rope": RoPE(TABLE[:0], TABLE[:0], POSITIONS)}),
    ("rope.positions has shape [4]", {"rope": RoPE(TABLE, TABLE, POSITIONS[:4])}),
    ("rope.sin requires a gradient", {"rope": RoPE(TABLE, TABLE.clone().requires_grad_())}),
]
TYPE_ERRORS = [
    ("head_dim is 8.0", {"head_dim": 8.0}),
    ("num_heads is 4", {"num_heads": 4}),
    ("qk_norm is a str", {"qk_norm": "rms"}),
    ("qk_norm.zero_centered is 1", {"qk_norm": QKNorm("rms", zero_centered=1)}),
    ("rope is a tuple", {"rope": (TABLE, TABLE)}),
    ("rope.cos is a NoneType", {"rope": RoPE(None, TABLE)}),
    ("rope.cos has dtype torch.complex64", {"rope": RoPE(TABLE.cfloat(), TABLE)}),
    ("rope.positions has dtype torch.float32", {"rope": RoPE(TABLE, TABLE, POSITIONS.float())}),
    ("rope.interleaved is 1", {"rope": RoPE(TABLE, TABLE, interleaved=1)}),
    ("rope.dim is 0.5", {"rope": RoPE(TABLE, TABLE, dim=0.5)}),
]


def with_a_layer_before(x, weight, **options):
    return freenorm.linear_norm_linear(x, torch.zeros(16, 16), weight, norm="rms", **options)


@pytest.mark.parametrize(
    ("function", "fixed"),
    [(freenorm.linear, {}), (freenorm.norm_linear, {"norm": "rms"}), (with_a_layer_before, {})],
    ids=["linear", "norm_linear", "linear_norm_linear"],
)
def test_each_mistake_is_named(function, fixed):
    for kind, mistakes in [(ValueError, VALUE_ERRORS), (TypeError, TYPE_ERRORS)]:
        for start, change in mistakes:
            if function is with_a_layer_before:
                start = re.sub("^weight", "weight2", start)
            with pytest.raises(kind, match=f"^{re.escape(start)}"):
                function(**{"x": X, "weight": WEIGHT, "head_dim": 8} | fixed | change)


def test_heads_exclude_a_sum_and_folded_weights():
    for name, value in [("residual", X), ("dropout", 0.5), ("branch_scale", X[0, 0])]:
        with pytest.raises(ValueError, match=f"^{name} is .* as head_dim is given"):
            freenorm.linear(X, WEIGHT[:16], head_dim=8, **{name: value})
    with pytest.raises(ValueError, match=r"^head_dim is given; .* folded"):
        freenorm.norm_linear(X, freenorm.fold(WEIGHT, norm="rms"), norm="rms", head_dim=8)


def test_the_tables_share_a_dtype():
    with pytest.raises(TypeError, match=r"^rope\.sin has dtype torch\.float32; .* like rope\.cos"):
        freenorm.linear(X.half(), WEIGHT.half(), head_dim=8, rope=RoPE(TABLE.half(), TABLE))
