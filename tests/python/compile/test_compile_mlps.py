"""The backend keeps an MLP whole, with the norm after it or else the one before."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

import freenorm
from support.backend import (
    WIDTH,
    Block,
    autocast,
    calls,
    check,
    conv1d,
    functions,
    options_of,
    pretend_planner,
    replace_inductor,
    rows,
    written_out_gelu,
)

pytest_plugins = ["support.compile_fixtures"]

dropout_on = partial(F.dropout, p=0.5, training=True)
dropout_off = partial(F.dropout, p=0.5, training=False)


def plain(m, x):
    return m.c(F.gelu(m.a(x)))


def gated(m, x):
    return m.c(m.a(x) * F.silu(m.b(x)))


MLPS = {
    "plain": plain,
    "gated": gated,
    "gpt2": lambda m, x: conv1d(m.c, written_out_gelu(conv1d(m.a, x))),
    "gated_conv1d": lambda m, x: conv1d(m.c, written_out_gelu(conv1d(m.b, x)) * conv1d(m.a, x)),
    "in_place": lambda m, x: m.c(F.relu(m.a(x), inplace=True)),
    "wide_activation": lambda m, x: m.c(F.silu(m.b(x).float()).to(x.dtype) * m.a(x)),
    "dropout_off": lambda m, x: dropout_off(m.c(dropout_off(F.gelu(m.a(x))))),
    "gated_dropout_off": lambda m, x: m.c(dropout_off(dropout_off(F.silu(m.b(x))) * m.a(x))),
}


def transformer_layer(mlp, m, x):
    """A pre-norm layer from its attention's output projection to the next layer's norm."""
    x = x + m.d(x.cos())
    x = x + mlp(m, m.rms(x))
    return m.norm(x), x


def pre_norm_stack(mlp, m, x):
    x = x + mlp(m, m.rms(x))
    return x + mlp(m, m.norm(x))


@pytest.mark.parametrize("mlp", MLPS.values(), ids=MLPS)
@pytest.mark.parametrize(
    ("wiring", "expected"),
    [(transformer_layer, ["linear_norm", "mlp_norm"]), (pre_norm_stack, ["norm_mlp"] * 2)],
    ids=["transformer_layer", "pre_norm_stack"],
)
def test_an_mlp_is_found_however_it_is_written(mlp, wiring, expected, traced_graphs):
    assert functions(check(Block(partial(wiring, mlp)), rows())) == expected
    assert not calls(traced_graphs[0], F.linear) + calls(traced_graphs[0], torch.addmm)


@pytest.mark.parametrize("name", ["gpt2", "wide_activation"])
def test_an_mlp_is_found_in_bf16_with_dynamic_shapes(name, graphs):
    model = Block(partial(transformer_layer, MLPS[name])).bfloat16()
    report = check(model, rows(dtype=torch.bfloat16), tolerance=0.03, dynamic=True)
    assert functions(report) == ["linear_norm", "mlp_norm"]


@pytest.mark.parametrize("mlp", [plain, gated])
def test_a_post_norm_mlp_is_given_its_input_as_the_residual(mlp, traced_graphs):
    model = Block(lambda m, x: (m.norm(x + mlp(m, x)), x.sin()))
    assert functions(check(model, rows())) == ["mlp_norm"]
    (call,) = calls(traced_graphs[0], freenorm.mlp_norm)
    assert call.kwargs["residual"] is call.kwargs["x"]


def joined_mlp(cut, m, x, product=F.linear):
    """One weight has both the gate and the up projection, and `cut` takes their results apart."""
    weight, bias = torch.cat([m.a.weight, m.b.weight]), torch.cat([m.a.bias, m.b.bias])
    gate, up = cut(product(m.norm(x), weight, bias))
    return x + m.c(F.silu(gate) * up)


def chunks(y):
    return y.chunk(2, dim=-1)


def slices(y):
    width = y.shape[-1] // 2
    return y[..., :width], y[..., width:]


def chunks_with_a_write(y):
    gate, up = chunks(y)
    y[0] = 1
    return gate, up


# How the result is cut, and whether that gives its halves as they are.
CUTS = {
    "chunk": (chunks, True),
    "gate_last": (lambda y: torch.chunk(y, 2, 2)[::-1], True),
    "split": (lambda y: y.split(WIDTH, -1), True),
    "split_sizes": (lambda y: torch.split(y, [WIDTH, WIDTH], dim=-1), True),
    "slices": (slices, True),
    "narrow": (lambda y: (y.narrow(-1, WIDTH, WIDTH), y.narrow(-1, 0, WIDTH)), True),
    "interleaved": (lambda y: (y[..., ::2], y[..., 1::2]), False),
    "overlapping": (lambda y: (y[..., :WIDTH], y[..., 8 : 8 + WIDTH]), False),
    "one_half_twice": (lambda y: (y[..., :WIDTH], y[..., :WIDTH]), False),
    "other_rows": (lambda y: (y[..., :WIDTH], y[:1, :, WIDTH:]), False),
    "gathered": (lambda y: (y[..., list(range(WIDTH))[::-1]], y[..., WIDTH:]), False),
    "whole_used_too": (lambda y: (y[..., :WIDTH], y[..., WIDTH:] + y.mean()), False),
    "written": (chunks_with_a_write, False),
}


@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
@pytest.mark.parametrize(("cut", "is_whole"), CUTS.values(), ids=CUTS)
def test_a_joined_weight_is_a_gate_only_if_it_is_cut_in_half(cut, is_whole, dynamic, traced_graphs):
    model = Block(partial(joined_mlp, cut))
    report = check(model, rows(), context=torch.no_grad, dynamic=dynamic)
    assert functions(report) == ["norm_mlp" if is_whole else "norm_linear"]


@pytest.mark.parametrize(
    "product", [F.linear, lambda x, w, b: x @ w.T.contiguous() + b], ids=["plain", "transposed"]
)
def test_a_joined_weight_trains_with_the_norm_on_either_side(product, traced_graphs):
    def wiring(m, x):
        before = joined_mlp(chunks, m, x, product)
        return before, m.rms(joined_mlp(chunks, m, m.d(x), product))

    assert functions(check(Block(wiring), rows())) == ["norm_mlp", "linear_norm", "mlp_norm"]


def sandwich(m, x):
    return x + m.norm(gated(m, m.rms(x)))


def parallel_mlps(m, x):
    y = m.rms(x)
    return m.norm(m.b(F.relu(m.a(x))) + m.d(F.gelu(m.c(y))))


# The wiring, and what each norm becomes.
CHOICES = {
    "no_residual": (lambda m, x: m.norm(plain(m, x)), ["mlp_norm"]),
    "over_a_linear_after": (lambda m, x: m.d(m.norm(plain(m, x))), ["mlp_norm"]),
    "over_a_linear_before": (lambda m, x: plain(m, m.norm(x + m.d(x))), ["norm_mlp"]),
    "between_two": (lambda m, x: gated(m, m.norm(plain(m, x))), ["mlp_norm"]),
    "last_norm": (lambda m, x: m.norm(x + plain(m, m.rms(x))), ["norm_mlp", None]),
    "then_a_head": (
        lambda m, x: m.d(m.norm(x + plain(m, m.rms(x)))),
        ["norm_mlp", "norm_linear"],
    ),
    "sandwich": (sandwich, ["norm_mlp", None]),
    "parallel_mlps": (parallel_mlps, ["norm_mlp", "mlp_norm"]),
    "three_layers": (
        lambda m, x: m.norm(plain(m, F.relu(m.b(m.rms(m.d(x)))))),
        ["linear_norm_linear", "mlp_norm"],
    ),
}


@pytest.mark.parametrize(("wiring", "expected"), CHOICES.values(), ids=CHOICES)
def test_each_norm_takes_its_best_choice_in_turn(wiring, expected, graphs):
    assert functions(check(Block(wiring), rows())) == expected


def hidden_used_too(m, x):
    hidden = F.gelu(m.a(x))
    return m.c(hidden) + hidden


def preactivation_used_too(m, x):
    preactivation = m.a(x)
    return m.c(F.gelu(preactivation)) + preactivation.sin()


def gate_used_too(m, x):
    gate = m.b(x)
    return m.c(F.silu(gate) * m.a(x)) + gate


def up_used_too(m, x):
    up = m.a(x)
    return m.c(F.silu(m.b(x)) * up) + up


def lora(m, layer, x):
    return layer(x) + 2 * F.linear(F.linear(x, m.b.weight[:8]), m.b.weight[:, :8])


def odd_hidden_width(m, x):
    return F.linear(F.gelu(F.linear(x, m.a.weight[:12])), m.c.weight[:, :12])


def write_in_between(m, x):
    hidden, weight = F.gelu(m.a(x)), m.c.weight + 0
    weight[0] = 1
    return F.linear(hidden, weight)


# What comes between two norms, and what those become.
BROKEN = {
    "hidden_dropout": (
        lambda m, x: m.c(dropout_on(F.gelu(m.a(x)))),
        ["linear_norm_linear", "linear_norm"],
    ),
    "output_dropout": (lambda m, x: dropout_on(plain(m, x)), ["linear_norm", "mlp_norm"]),
    "hidden_used_too": (hidden_used_too, ["linear_norm_linear", "linear_norm"]),
    "preactivation_used_too": (preactivation_used_too, ["linear_norm_linear", "linear_norm"]),
    "gate_used_too": (gate_used_too, ["linear_norm", "linear_norm"]),
    "up_used_too": (up_used_too, ["linear_norm", "linear_norm"]),
    "gate_of_other_rows": (
        lambda m, x: m.c(F.silu(m.b(x.sin())) * m.a(x)),
        ["linear_norm", "linear_norm"],
    ),
    "no_activation": (lambda m, x: m.c(m.b(x) * m.a(x)), ["linear_norm", "linear_norm"]),
    "lora_on_up": (lambda m, x: m.c(F.gelu(lora(m, m.a, x))), ["linear_norm", "linear_norm"]),
    "lora_on_down": (
        lambda m, x: lora(m, m.c, F.gelu(m.a(x))),
        ["linear_norm_linear", "linear_norm"],
    ),
    "odd_hidden_width": (odd_hidden_width, ["linear_norm", "linear_norm"]),
    "write_in_between": (write_in_between, ["linear_norm_linear", "linear_norm"]),
}


@pytest.mark.parametrize(("between", "expected"), BROKEN.values(), ids=BROKEN)
def test_what_is_not_a_whole_mlp_is_fused_layer_by_layer(between, expected, traced_graphs):
    model = Block(lambda m, x: m.norm(between(m, m.rms(m.d(x)))))
    assert functions(check(model, rows())) == expected


def test_an_mlp_is_not_left_for_a_norm_that_the_planner_refuses(monkeypatch, fresh_dynamo):
    replace_inductor(monkeypatch, "eager")
    with pretend_planner(monkeypatch, lambda operator, x: operator != "linear_norm"):
        report = check(Block(partial(transformer_layer, plain)), rows())
    assert functions(report) == ["norm_mlp", None]
    assert report.left[0].reason == "as linear_norm, another fusion has its linear layer"


@pytest.mark.parametrize("mlp", [plain, gated])
def test_autocast_keeps_the_sum_after_an_mlp_in_fp32(mlp, traced_graphs):
    def wiring(m, x):
        y, total = transformer_layer(mlp, m, x)
        return m.d(y), total

    report = check(Block(wiring), rows(), context=autocast, tolerance=0.03)
    assert functions(report) == ["linear_norm", "mlp_norm"]


def test_autocast_does_not_round_the_result_of_a_post_norm_mlp(graphs):
    model = Block(lambda m, x: m.norm(x + plain(m, x)))
    assert functions(check(model, rows(), context=autocast, tolerance=0.03)) == ["mlp_norm"]
    assert "return_fp32" in options_of(graphs[0], freenorm.mlp_norm)[0]
