"""One small change to a pattern never makes the compiled program differ from eager mode."""

import ast
import itertools
import math
import random

import pytest
import torch
import torch.nn.functional as F

import freenorm
from support.backend import WIDTH, Block, assert_close_in_norm, rows, step

pytest_plugins = ["support.compile_fixtures"]

# Each is the body of a function of the layers `m` and the input `x`, and its result is `out`.
PATTERNS = {
    "relu2": "y = m.a(m.norm(x)); out = F.relu(y) ** 2",
    "leaky_relu": "y = m.a(m.rms(x)); out = F.leaky_relu(y, 0.01)",
    "silu": "y = m.a(m.norm(x)); out = torch.div(y, torch.add(torch.exp(-y), 1))",
    "gelu": "y = m.a(m.rms(x)); out = y * 0.5 * torch.add(torch.erf(y / math.sqrt(2)), 1)",
    "gelu_tanh": "y = m.a(m.norm(x)); u = math.sqrt(2 / math.pi) * (y + 0.044715 * y**3);"
    " out = 0.5 * y * (1 + torch.tanh(u))",
    "rms_norm": "r = torch.rsqrt(torch.add(x.pow(2).mean(-1, True), 0.1));"
    " out = m.a(x * r * (1 + m.gain))",
    "layer_norm": "y = m.a(x); c = torch.sub(y, y.mean(-1, True));"
    " v = y.var(-1, keepdim=True, correction=0);"
    " out = torch.div(c, (v + 0.1) ** 0.5) * m.gain + m.shift",
    "conv1d": "y = torch.addmm(m.a.bias, x.flatten(0, 1), m.a.weight);"
    " s = torch.add(x, y.view_as(x)); out = torch.add(m.norm(s) @ m.b.weight.T, m.b.bias), s",
    "sandwich": "out = torch.add(x, F.layer_norm(m.a(x), [WIDTH], m.gain, m.shift, 0.1))",
    "norm_mlp": "y = m.rms(x); g = m.a(y); out = torch.add(x, m.c(g * g.sigmoid() * m.b(y)))",
    "mlp_norm": "out = m.norm(torch.add(x, m.b(F.dropout(F.gelu(m.a(x)), 0.0))))",
    "branch": "y = F.dropout(m.a(x), 0.25) * m.gain * x[:, :1, :1];"
    " out = m.norm(torch.add(x, y / 3))",
    "ada_ln": "s = torch.add(x, x[:, 2:3] * m.a(x));"
    " out = F.layer_norm(s, [WIDTH]) * (1 + x[:, :1]) + x[:, 1:2], s",
    "two_norms": "out = m.norm(torch.add(x, F.rms_norm(m.a(x), [WIDTH], m.gain, 1e-5)))",
    "rope": "t = torch.arange(20, dtype=x.dtype).view(5, 1, 4); u = torch.cat([t, t], -1);"
    " q = F.rms_norm(m.a(x).view(3, 5, 2, 8), [8], m.gain[:8], 0.1);"
    " out = torch.add(q * u.cos(), torch.cat([-q[..., 4:], q[..., :4]], -1) * u.sin())",
    "paired_rope": "t = torch.arange(20, dtype=x.dtype).view(5, 1, 4); c = t.cos(); s = t.sin();"
    " q = F.rms_norm(m.a(x).view(3, 5, 2, 8), [8]); a = q[..., 0::2]; b = q[..., 1::2];"
    " out = torch.stack([torch.sub(a * c, b * s), torch.add(b * c, a * s)], -1).flatten(-2)",
    "sdpa": "q = m.a(x).view(3, 5, 2, 8).transpose(1, 2); k = x.view(3, 5, 2, 8).transpose(1, 2);"
    " r = k[:, :1, None].expand(3, 1, 2, 5, 8).reshape(3, 2, 5, 8); w = x[0, :, :5] > 0;"
    " b = torch.zeros(5, 5, dtype=x.dtype).masked_fill(w, -torch.inf);"
    " out = F.scaled_dot_product_attention(q, r, k[:, 1:].repeat_interleave(2, 1), b, scale=0.5)",
    "softmax": "q = m.a(x).view(3, 2, 5, 8); k = x.view(3, 2, 5, 8); s = torch.div(q @ k.mT, 3);"
    " w = torch.ones(5, 5).triu(1) > 0; out = s.masked_fill(w, -torch.inf).softmax(-1) @ k",
    "hstu": "q = m.a(x).view(3, 2, 5, 8); k = x.view(3, 2, 5, 8);"
    " w = (x[0, :, :5] > 0).to(x.dtype);"
    " out = (torch.div(F.silu(q @ k.transpose(2, 3) * 0.5), 5) * (1 - w)) @ k",
    "article": "z = x.repeat(1, 1, 4); n = F.layer_norm(z, [64]); k = z.sin()[:, None];"
    " y = (F.relu(n.view(3, 5, 1, 64).transpose(1, 2) @ k.mT) @ k).transpose(1, 2).flatten(2);"
    " out = torch.add(z, F.rms_norm(torch.add(y, n), [64], eps=1e-5))",
}

NEW_CONSTANTS = ("{} * 1.001", "{} + 1", "{} - 1", "-{}")
NEW_OPERATORS = (
    *("{} + 1e-6", "{} * 1.001", "-{}", "{}.relu()", "{}.tanh()", "{}.detach()"),
    *("{} + 2**45 - 2**45", "torch.div({}, 2**-5, rounding_mode='floor') * 2**-5"),
    *("{}.half().float()", "{}.bfloat16().float()", "{}.relu_()", "{}.float().neg_()"),
)
NEW_KEYWORDS = {
    "add": "alpha=2",
    "sub": "alpha=2",
    "addmm": "beta=2",
    "div": "rounding_mode='trunc'",
    "mean": "dtype=torch.half",
    "gelu": "approximate='tanh'",
}


def replacements(node):
    """The source of each expression that could stand in this one's place."""
    is_read = isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    is_variable = is_read and node.id not in ("m", "F", "torch", "math", "WIDTH")
    if not is_variable and not isinstance(node, ast.Call | ast.BinOp | ast.Constant):
        return []
    source = ast.unparse(node)
    if isinstance(node, ast.Constant) and not isinstance(node.value, int | float):
        return []
    if {each.id for each in ast.walk(node) if isinstance(each, ast.Name)} <= {"math"}:
        return [change.format(f"({source})") for change in NEW_CONSTANTS]
    found = [change.format(f"({source})") for change in NEW_OPERATORS]
    if keyword := isinstance(node, ast.Call) and NEW_KEYWORDS.get(node.func.attr):
        found += [f"{source[:-1]}, {keyword})"] * 4
    return found


def near_misses(pattern):
    return [
        f"{pattern[: node.col_offset]}({replacement}){pattern[node.end_col_offset :]}"
        for node in ast.walk(ast.parse(pattern))
        for replacement in replacements(node)
    ]


def program(body):
    """A model and its input. fp64 shows the smallest change, but no cast from it is fused."""
    names = {"torch": torch, "F": F, "math": math, "WIDTH": WIDTH}
    exec(f"def wiring(m, x): x = x.clone(); {body}; return out", names)
    dtype = torch.float32 if "float()" in body or "half" in body else torch.float64
    return Block(names["wiring"]).to(dtype), rows(dtype=dtype)


def run(model, x, body, function=None):
    """Autograd refuses most writes in place."""
    context = torch.no_grad if "_()" in body else torch.enable_grad
    return step(model, [x], function=function, context=context)


def compare(body):
    """Returns the report, or None if eager mode fails or gives a value that is not finite."""
    model, x = program(body)
    try:
        expected = run(model, x, body)
    except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
        return None
    if not all(y is None or y.isfinite().all() for y in expected):
        return None
    with freenorm.record_fusions() as report:
        found = run(model, x, body, torch.compile(model, backend="freenorm", fullgraph=True))
    torch.compiler.reset()
    tolerance = 1e-10 if x.dtype == torch.float64 else 2e-5
    try:
        assert "the rewrite failed" not in str(report)
        assert [getattr(y, "dtype", y) for y in found] == [getattr(y, "dtype", y) for y in expected]
        assert_close_in_norm(found, expected, tolerance)
    except AssertionError as error:
        raise AssertionError(f"{body}\n{report}") from error
    return report


@pytest.mark.parametrize("name", PATTERNS)
def test_a_near_miss_gives_the_results_of_eager_mode(name, graphs, pytestconfig):
    assert compare(PATTERNS[name]).fused
    bodies = near_misses(PATTERNS[name])
    random.Random(name).shuffle(bodies)
    count = math.ceil(pytestconfig.getoption("--cases") / 10)
    compared = list(itertools.islice(filter(None, map(compare, bodies)), count))
    assert len(compared) >= min(count, len(bodies) // 2)
