"""The backend finds each way of writing a norm and a linear layer."""

import pytest
import torch
import torch.nn.functional as F

from support.backend import WIDTH, Block, check, conv1d, functions, rows

pytest_plugins = ["support.compile_fixtures"]
pytestmark = pytest.mark.usefixtures("graphs")


def cases(table):
    return pytest.mark.parametrize("case", table.values(), ids=table)


def mean_square(x):
    return x.pow(2).mean(-1, keepdim=True)


def llama(m, x):
    wide = x.to(torch.float32)
    return m.gain * (wide * torch.rsqrt(mean_square(wide) + 0.1)).to(x.dtype)


def gemma(m, x):
    normalized = x.float() * torch.rsqrt(mean_square(x.float()) + 0.1)
    return (normalized * (1.0 + m.gain.float())).type_as(x)


def cohere(m, x):
    mean = x.mean(dim=-1, keepdim=True)
    return (x - mean) * (mean_square(x - mean) + 0.1).rsqrt() * m.gain + m.shift


def with_variance(x, unbiased):
    variance = x.var(-1, keepdim=True, unbiased=unbiased)
    return (x - x.mean(-1, keepdim=True)) / torch.sqrt(variance + 0.1)


NORMS = {
    "layer_norm": lambda m, x: m.norm(x),
    "rms_norm": lambda m, x: m.rms(x),
    "functional": lambda m, x: F.layer_norm(x, x.shape[-1:], eps=0.1) * m.gain + m.shift,
    "one_plus": lambda m, x: F.layer_norm(x, [WIDTH], m.gain + 1, m.shift),
    "llama": llama,
    "gemma": gemma,
    "cohere": cohere,
    "division": lambda m, x: x / (0.1 + (x * x).mean(2, True)).sqrt(),
    "power": lambda m, x: (x.square().mean([-1], keepdim=True) + 0.1) ** -0.5 * x,
    "variance": lambda m, x: with_variance(x, unbiased=False),
}


@cases(NORMS)
def test_a_norm_is_found_however_it_is_written(case):
    assert functions(check(Block(lambda m, x: m.a(case(m, x))), rows())) == ["norm_linear"]


@pytest.mark.parametrize("function", [llama, gemma])
def test_the_casts_of_a_16_bit_norm_are_part_of_it(function, dtype):
    model = Block(lambda m, x: m.a(function(m, x))).to(dtype)
    assert functions(check(model, rows(dtype=dtype), tolerance=0.03)) == ["norm_linear"]


def test_the_default_eps_of_rms_norm_is_that_of_pytorch(dtype):
    model = Block(lambda m, x: m.a(m.rms(x))).to(dtype)
    x = rows(dtype=dtype) * 2**-10
    with torch.no_grad():
        found = torch.compile(model, backend="freenorm")(x)
        torch.testing.assert_close(found, model(x), rtol=0.02, atol=0.02)


LOOKALIKES = {
    "two_dimensions": lambda m, x: F.layer_norm(x, x.shape[-2:]),
    "over_tokens": lambda m, x: x * torch.rsqrt(x.pow(2).mean(1, keepdim=True) + 0.1),
    "sum": lambda m, x: x * torch.rsqrt(x.pow(2).sum(-1, keepdim=True) + 0.1),
    "fourth_power": lambda m, x: x * torch.rsqrt(x.pow(4).mean(-1, keepdim=True) + 0.1),
    "other_rows": lambda m, x: x.sin() * torch.rsqrt(mean_square(x) + 0.1),
    "eps_outside": lambda m, x: x / (mean_square(x).sqrt() + 0.1),
    "half_centered": lambda m, x: (x - x.mean(-1, True)) * torch.rsqrt(mean_square(x) + 0.1),
    "unbiased": lambda m, x: with_variance(x, unbiased=True),
    "gain_after_bias": lambda m, x: (m.rms(x) + m.shift) * m.gain,
    "gain_for_each_row": lambda m, x: F.rms_norm(x, [WIDTH]) * x,
    "scaled_bias": lambda m, x: torch.add(m.rms(x), m.shift, alpha=2),
    "corrected": lambda m, x: (x - x.mean(-1, True)) / (x.var(-1, keepdim=True) + 0.1).sqrt(),
    "floored": lambda m, x: torch.div(x, (mean_square(x) + 0.1).sqrt(), rounding_mode="floor"),
    "scaled_eps": lambda m, x: x * torch.add(mean_square(x), 0.1, alpha=3).rsqrt(),
    "rounded_mean": lambda m, x: x * ((x * x).mean(-1, True, dtype=torch.half) + 0.1).rsqrt(),
    "rounded_scale": lambda m, x: x * (mean_square(x) + 0.1).rsqrt().half(),
    "rounded_before_gain": lambda m, x: F.rms_norm(x, [WIDTH]).bfloat16() * m.gain,
}


@cases(LOOKALIKES)
def test_what_only_resembles_a_norm_is_left(case):
    assert not check(Block(lambda m, x: m.a(case(m, x))), rows()).fused


def test_a_rounding_to_the_other_16_bit_dtype_is_kept():
    model = Block(lambda m, x: m.a(m.norm(x).bfloat16().type_as(x))).half()
    (decision,) = check(model, rows(dtype=torch.half), tolerance=0.03).left
    assert "rounded to torch.bfloat16" in decision.reason


def test_an_eps_may_be_a_symbolic_integer():
    model = Block(lambda m, x: m.a(x * torch.rsqrt(mean_square(x) + x.size(0))))
    for count in (3, 4):
        assert functions(check(model, rows(count, 5), dynamic=True)) == ["norm_linear"]


LINEARS = {
    "conv1d": conv1d,
    "matmul": lambda layer, x: x @ layer.weight,
    "transposed_with_bias": lambda layer, x: torch.matmul(x, layer.weight.T) + layer.bias,
    "keywords": lambda layer, x: F.linear(input=x, weight=layer.weight.t(), bias=None),
}


@cases(LINEARS)
@pytest.mark.parametrize("dynamic", [False, True], ids=["static", "dynamic"])
def test_a_linear_layer_is_found_however_it_is_written(case, dynamic):
    model = Block(lambda m, x: case(m.b, m.norm(case(m.a, x) + x)))
    assert functions(check(model, rows(), dynamic=dynamic)) == ["linear_norm_linear"]


def pre_norm_stream(m, x):
    total = x + m.a(x)
    return total + m.b(m.norm(total))


def two_readers(m, x):
    y = m.norm(m.a(x))
    return m.b(y), m.c(y)


def three_readers(m, x):
    y = m.rms(x)
    return m.a(y).view(3, 5, 2, -1), F.linear(y, m.b.weight).transpose(0, 1), m.c(y)


def gated(m, x):
    y = m.rms(x)
    return m.c(m.a(y) * F.silu(m.b(y))) + x


# The wiring, what each norm becomes, and the linear layers that remain.
SHAPES = {
    "post_norm": (lambda m, x: m.norm(x + m.a(x)), ["linear_norm"], 0),
    "sandwich": (lambda m, x: x + m.norm(m.a(x)), ["linear_norm"], 0),
    "widened_result": (lambda m, x: m.norm(m.a(x)).double(), ["linear_norm"], 0),
    "returned_sum": (pre_norm_stream, ["linear_norm_linear"], 0),
    "parallel_branches": (lambda m, x: m.norm(m.a(x) + m.b(x)), ["linear_norm"], 1),
    "two_readers": (two_readers, ["linear_norm"], 2),
    "three_readers": (three_readers, ["norm_linear"], 0),
    "odd_width": (lambda m, x: F.linear(m.norm(m.a(x)), x[0]), ["linear_norm"], 1),
    "chain": (lambda m, x: m.rms(m.b(m.norm(m.a(x)))), ["linear_norm", "linear_norm"], 0),
    "mlp": (lambda m, x: x + m.b(F.gelu(m.a(m.norm(x)))), ["norm_mlp"], 0),
    "mlp_without_sum": (lambda m, x: m.b(F.gelu(m.a(m.norm(x)))), ["norm_mlp"], 0),
    "gated_mlp": (gated, ["norm_mlp"], 0),
    "broadcast_residual": (lambda m, x: m.norm(m.a(x) + x[:1]), [None], 1),
}


@cases(SHAPES)
def test_a_norm_takes_the_best_of_the_layers_beside_it(case, graphs):
    wiring, expected, remaining = case
    assert functions(check(Block(wiring), rows())) == expected
    assert len(graphs[0].graph.find_nodes(op="call_function", target=F.linear)) == remaining
