"""QK-norm and RoPE go into the projection, in every spelling."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import freenorm
from support.backend import Block, autocast, calls, check, functions, options_of

pytest_plugins = ["support.compile_fixtures"]

BATCH, TOKENS, SIZE = 2, 5, 8


def angles(x, pairs=SIZE // 2):
    return torch.arange(x.shape[1])[:, None] * 0.3 ** torch.arange(pairs)


def rotate_half(x):
    return torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), dim=-1)


def transformers_style(x, angle):
    doubled = torch.cat((angle, angle), -1)
    x = x.transpose(1, 2)
    return (x * doubled.cos() + rotate_half(x) * doubled.sin()).transpose(1, 2)


def partial(x, angle):
    return torch.cat([halves(x[..., :4], angle[:, :2]), x[..., 4:]], -1)


def complex_style(x, angle):
    turns = torch.polar(torch.ones_like(angle), angle).view(1, x.shape[1], 1, -1)
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * turns).flatten(3).type_as(x)


def halves(x, angle):
    cos, sin = angle.cos().unsqueeze(-2), angle.sin().unsqueeze(-2)
    x1, x2 = torch.chunk(x, 2, dim=-1)
    return torch.cat((x1 * cos - x2 * sin, x2 * cos + x1 * sin), dim=-1)


def backwards(x, angle):
    cos, sin = angle.cos()[:, None], angle.sin()[:, None]
    x1, x2 = x.split(SIZE // 2, -1)
    return torch.cat([x1 * cos + x2 * sin, x1 * (-1) * sin + x2 * cos], 3)


def interleaved(x, angle):
    cos, sin = (each.repeat_interleave(2, -1)[:, None] for each in (angle.cos(), angle.sin()))
    return x * cos + torch.stack((-x[..., 1::2], x[..., ::2]), -1).flatten(-2) * sin


def table_of_pairs(x, angle):
    table = torch.stack([angle.cos(), angle.sin()], -1).view(1, x.shape[1], 1, -1, 2)
    pairs = x.float().reshape(*x.shape[:-1], -1, 2)
    first = pairs[..., 0] * table[..., 0] - pairs[..., 1] * table[..., 1]
    second = pairs[..., 1] * table[..., 0] + pairs[..., 0] * table[..., 1]
    return torch.stack([first, second], -1).flatten(3).type_as(x)


ROTATIONS = [
    transformers_style,
    partial,
    complex_style,
    halves,
    backwards,
    interleaved,
    table_of_pairs,
]


class Projection(Block):
    def __init__(self, rotate, *, is_joined=False, has_norm=False):
        super().__init__(None)
        self.rotate, self.is_joined, self.has_norm = rotate, is_joined, has_norm
        self.qkv, self.k = nn.Linear(16, 4 * SIZE), nn.Linear(16, SIZE)
        self.v = nn.Linear(16, SIZE, bias=False)

    def forward(self, x):
        flat = (
            self.qkv(x).split([16, SIZE, SIZE], -1)
            if self.is_joined
            else (self.a(x), self.k(x), self.v(x))
        )
        q, k, v = (each.view(*x.shape[:2], -1, SIZE) for each in flat)
        if self.has_norm:
            q, k = F.rms_norm(q, [SIZE], self.gain[:SIZE]), F.rms_norm(k, [SIZE], self.gain[SIZE:])
        angle = angles(x)
        q, k, v = (
            each.transpose(1, 2) for each in (self.rotate(q, angle), self.rotate(k, angle), v)
        )
        return F.scaled_dot_product_attention(q, k, v, enable_gqa=True)


def example():
    return torch.randn(BATCH, TOKENS, 16)


def heads_options(graphs):
    return [
        each & {"qk_norm", "rope", "num_heads"} for each in options_of(graphs[-1], freenorm.linear)
    ]


@pytest.mark.parametrize("is_joined", [False, True])
@pytest.mark.parametrize("rotate", ROTATIONS)
def test_each_spelling_is_one_call(rotate, is_joined, graphs, monkeypatch):
    model = Projection(rotate, is_joined=is_joined, has_norm=True)
    assert functions(check(model, example())) == ["linear", "linear", "gdpa"]
    assert heads_options(graphs) == [{"qk_norm", "rope"} | ({"num_heads"} if is_joined else set())]


def test_under_autocast_with_dynamic_shapes(traced_graphs):
    model = Projection(transformers_style)
    check(model, example(), context=autocast, tolerance=0.03, dynamic=True)
    assert heads_options(traced_graphs) == [{"rope"}]
    count = len(traced_graphs)
    check(model, torch.randn(3, 11, 16), context=autocast, tolerance=0.03, dynamic=True)
    assert len(traced_graphs) == count


def test_a_norm_needs_no_rotation(graphs):
    check(Projection(lambda x, _: x, has_norm=True), example())
    assert heads_options(graphs) == [{"qk_norm"}]


def test_a_result_that_is_kept_has_eager_modes_strides(graphs):
    model = Block(
        lambda m, x: halves(m.a(x).view(BATCH, TOKENS, 2, SIZE).transpose(1, 2), angles(x[:, :1]))
    )
    check(model, example())
    assert heads_options(graphs) == [{"rope"}]
    assert torch.compile(model, backend="freenorm")(example()).stride() == model(example()).stride()


def test_tables_that_might_differ_within_a_pair_are_left(graphs):
    table = torch.randn(TOKENS, 1, SIZE)
    model = Projection(lambda x, _: x * table.cos() + rotate_half(x) * table.sin(), has_norm=True)
    report = check(model, example())
    assert not any("rope" in each for each in heads_options(graphs))
    assert all(each.cure.startswith("compute cos and sin") for each in report.left)
    assert len(report.left) == 2


@pytest.mark.parametrize(
    "rotate",
    [
        lambda x, angle: torch.cat([x[:, :1], halves(x[:, 1:], angle[1:])], 1),
        lambda x, angle: halves(x, angle * x.sum().detach()),
        lambda x, angle: halves(halves(x, angle), angle.flip(0)),
        lambda x, angle: halves(x.flip(1), angle),
    ],
    ids=["prefix", "data", "twice", "flipped"],
)
def test_other_rotations_keep_their_meaning(rotate, graphs):
    check(Projection(rotate, is_joined=True), example())
    assert calls(graphs[-1], freenorm.gdpa)
