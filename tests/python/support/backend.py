"""Runs the compile backend on a CPU, and compares a compiled model with the model itself."""

import copy
import math
from collections import Counter
from contextlib import contextmanager, nullcontext

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._pytree import tree_leaves

import freenorm
from freenorm._attention.pairs import Pairs
from freenorm._autograd import chain
from freenorm._autograd.seam import is_split_faster
from freenorm._calls.dropout import Dropout
from freenorm._compile import planner, sdpa
from freenorm._compile.patterns import norms
from support.calls import map_tensors
from support.paths import pretend_hopper

WIDTH = 16
# Spares the C++ compiler its probes of the CPU, and ATen's vector headers.
SCALAR_CODE = {"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False}


@contextmanager
def pretend_planner(
    monkeypatch, accepts=lambda operator, x: True, times=lambda operator, x: 1.0, is_ours=False
):
    """Gives the planner's operators CPU kernels, which fuse whatever it `accepts`."""
    pretend_hopper(monkeypatch)
    # The tests' sizes are all too small for the backend's own rules.
    monkeypatch.setattr(planner, "_DECODE_ROWS", 0)
    monkeypatch.setattr(norms, "_FEWEST_ROWS", 1)
    monkeypatch.setattr(sdpa, "why_slower", lambda *_: None)

    def planner_of(operator):
        def plan(x, *_):
            is_fused = accepts(operator, x)
            reason = "it is faster" if is_fused else "it is slower"
            return is_fused, operator, reason, times(operator, x), is_fused or is_ours

        return plan

    with torch.library._scoped_library("freenorm", "FRAGMENT") as library:
        for operator in ("linear_norm", "norm_linear", "norm_linear_heads", "attention"):
            library.impl(f"_plan_{operator}", planner_of(operator), "CPU")
        is_split_faster.cache_clear()
        try:
            yield
        finally:
            is_split_faster.cache_clear()


def drop_fixed_columns(monkeypatch):
    """Gives `F.dropout` and ours one mask, so that fused and eager results can be compared."""

    def is_kept(width):
        return torch.arange(width) % 3 > 0

    def dropout(x, rate, training):
        return x * is_kept(x.shape[-1]) / (1 - rate) if training and rate else x

    monkeypatch.setattr(torch._VF, "dropout", dropout)
    monkeypatch.setattr(chain, "draw_seed", lambda device: torch.zeros(1, dtype=torch.int64))
    monkeypatch.setattr(Dropout, "is_kept", lambda _, shape: is_kept(shape[-1]).expand(shape))
    monkeypatch.setattr(Pairs, "_is_kept", lambda pairs: is_kept(pairs._key.shape[-1]))


def replace_inductor(monkeypatch, backend):
    """Its code generation takes many seconds. Returns the list of graphs that it is given."""
    graphs = []

    def compile_rest(self, module, inputs):
        graphs.append(module)
        return torch._dynamo.lookup_backend(backend)(module, inputs)

    monkeypatch.setattr(torch._TorchCompileInductorWrapper, "__call__", compile_rest)
    return graphs


class Block(nn.Module):
    """Layers of one width, with parameters that matter, wired by `forward(block, *inputs)`."""

    def __init__(self, forward, width=WIDTH):
        super().__init__()
        self.wiring = forward
        self.a, self.b, self.c, self.d = (nn.Linear(width, width) for _ in range(4))
        self.norm, self.rms = nn.LayerNorm(width), nn.RMSNorm(width)
        self.gain, self.shift = (nn.Parameter(torch.empty(width)) for _ in range(2))
        perturb_vectors(self)

    def forward(self, *inputs):
        return self.wiring(self, *inputs)


def conv1d(layer, x):
    """GPT-2's linear layer."""
    flat = torch.addmm(layer.bias, x.view(-1, x.size(-1)), layer.weight)
    return flat.view(*x.size()[:-1], WIDTH)


def written_out_gelu(x):
    return 0.5 * x * (1.0 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * torch.pow(x, 3))))


def residual_block(m, x):
    total = x + m.a(x)
    return total + F.gelu(m.b(m.norm(total)))


def two_mlps(m, x):
    """Its norms become `linear_norm`, a plain `mlp_norm` and a gated `norm_mlp`."""
    x = x + m.a(x)
    x = x + m.norm(x + m.c(F.gelu(m.b(m.rms(x)))))
    y = m.rms(x)
    return x + m.d(F.silu(m.a(y)) * m.b(y))


def perturb_vectors(model):
    """Gains start at one and biases at zero, where leaving either out would go unnoticed."""
    for parameter in model.parameters():
        if parameter.dim() == 1:
            nn.init.uniform_(parameter, 0.25, 1.25)
    return model


def step(model, inputs, *, function=None, context=nullcontext):
    """The outputs, and then the gradients of the inputs and the parameters."""
    inputs = [x.detach().clone().requires_grad_(x.is_floating_point()) for x in inputs]
    torch.manual_seed(1)
    with context():
        outputs = tree_leaves((model if function is None else function)(*inputs))
    if not outputs[0].requires_grad:
        return outputs
    loss = sum((y.float() * _pattern(y)).sum() for y in outputs)
    leaves = [x for x in (*inputs, *model.parameters()) if x.requires_grad]
    return [*outputs, *torch.autograd.grad(loss, leaves, allow_unused=True)]


def _pattern(y):
    """Under a plain sum, a LayerNorm's input would have almost no gradient."""
    generator = torch.Generator(y.device).manual_seed(2)
    return torch.randn(y.shape, generator=generator, device=y.device)


def assert_close_in_norm(results, expected, tolerance):
    """A gradient that should vanish, as a key's bias has, is measured against the others."""
    assert [y is None for y in results] == [y is None for y in expected]
    pairs = [(y, truth) for y, truth in zip(results, expected, strict=True) if y is not None]
    typical = torch.stack([truth.float().norm() for _, truth in pairs]).median()
    for y, truth in pairs:
        assert y.shape == truth.shape
        assert (y.float() - truth.float()).norm() <= tolerance * (truth.norm() + 0.1 * typical)


def check(model, *inputs, context=nullcontext, tolerance=1e-4, **settings):
    """Compiles the model and compares a step of it with eager mode. Returns the report."""
    compiled = torch.compile(model, backend="freenorm", **{"fullgraph": True} | settings)
    with freenorm.record_fusions() as report:
        results = step(model, inputs, function=compiled, context=context)
    assert "the rewrite failed" not in str(report)
    eager = step(model, inputs, context=context)
    assert map_tensors(lambda y: y.dtype, results) == map_tensors(lambda y: y.dtype, eager)
    if any(parameter.dtype != torch.float32 for parameter in model.parameters()):
        wide = [x.float() if x.is_floating_point() else x for x in inputs]
        eager = step(copy.deepcopy(model).float(), wide, context=context)
    assert_close_in_norm(results, eager, tolerance)
    return report


def functions(report):
    return [decision.function for decision in report.decisions]


def calls(graph, function):
    return graph.graph.find_nodes(op="call_function", target=function)


def options_of(graph, function):
    """For each call, the names of the arguments that are set."""
    return [
        {name for name, each in node.kwargs.items() if each not in (None, False)}
        for node in calls(graph, function)
    ]


def counts(report):
    return dict(Counter(functions(report)))


def rows(*shape, dtype=torch.float32):
    return (torch.randn(*(shape or (3, 5)), WIDTH) + 0.5).to(dtype)


def autocast():
    return torch.autocast("cpu", torch.bfloat16)
