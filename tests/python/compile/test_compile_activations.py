"""The backend finds an activation however it is written, and takes nothing else for one."""

import math

import pytest
import torch
import torch.nn.functional as F

from support.backend import Block, check, rows, written_out_gelu
from support.baselines import ACTIVATIONS

pytest_plugins = ["support.compile_fixtures"]


def activations_found(graphs, *formulas):
    """Each follows a norm and a linear layer of its own, in one graph."""
    check(Block(lambda m, x: [formula(m.a(m.norm(x))) for formula in formulas]), rows())
    nodes = graphs[-1].graph.nodes
    return [node.kwargs["activation"] for node in nodes if "activation" in node.kwargs]


SPELLINGS = {
    "relu": [
        lambda x: F.relu(x, inplace=True),
        lambda x: x + torch.relu(-x),
        lambda x: F.leaky_relu(x, 0.0),
    ],
    "relu2": [
        lambda x: torch.square(F.relu(x)),
        lambda x: x.relu() ** 2.0,
        lambda x: x * x.relu(),
    ],
    "leaky_relu": [
        lambda x: F.leaky_relu(x, negative_slope=0.01),
        lambda x: x.relu() - (-x).relu() / 100,
        lambda x: 0.99 * x.relu() + 0.01 * x,
    ],
    "gelu": [
        lambda x: x * 0.5 * (1 + torch.erf(x / math.sqrt(2))),
        lambda x: x * 0.5 * (torch.erf(x / 1.41421) + 1),
        lambda x: (x - x * torch.erf(-0.70710678 * x)) / 2,
        lambda x: x / math.sqrt(2) * (1 + torch.erf(x / math.sqrt(2))) / math.sqrt(2),
    ],
    "gelu_tanh": [
        written_out_gelu,
        lambda x: 0.5 * x * (1.0 + torch.tanh(x * 0.7978845608 * (1.0 + 0.044715 * x * x))),
        lambda x: x * 0.5 * (1.0 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x))),
        lambda x: x * (0.5 + 0.5 * torch.tanh(x * (0.797885 + 0.035677 * x.square()))),
        lambda x: x * torch.sigmoid(1.5957691216 * torch.add(x, x**3.0, alpha=0.044715)),
    ],
    "silu": [
        lambda x: x * x.sigmoid(),
        lambda x: x.neg().neg_().sigmoid_() * x,
        lambda x: x / (1 + torch.exp(-x)),
        lambda x: x * (1 + math.e**-x) ** -1,
        lambda x: x * (1 - torch.sigmoid(-x)),
        lambda x: x / 2 * (1 + torch.tanh(x / 2)),
        lambda x: F.silu(input=x.float()).to(x.dtype),
    ],
    "hardswish": [lambda x: F.hardswish(x, True)],
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_an_activation_is_found_however_it_is_written(name, graphs):
    formulas = [ACTIVATIONS[name], *SPELLINGS[name]]
    assert activations_found(graphs, *formulas) == [name] * len(formulas)


def test_the_activations_of_transformers_are_found(graphs):
    table = pytest.importorskip("transformers.activations").ACT2FN
    tanh_forms = ("new", "fast", "accurate", "pytorch_tanh", "python_tanh")
    expected = {f"gelu_{form}": "gelu_tanh" for form in tanh_forms}
    expected |= {name: name for name in ("gelu", "relu", "relu2", "leaky_relu", "silu")}
    expected |= {"gelu_python": "gelu", "gelu_10": "gelu", "swish": "silu", "quick_gelu": None}
    assert activations_found(graphs, *(table[name] for name in expected)) == [*expected.values()]


# A formula, and the activation with which it begins.
LOOKALIKES = {
    "epsilon": (lambda x: (F.relu(x) + 1e-6).log(), "relu"),
    "tiny_epsilon": (lambda x: (F.relu(x) + 1e-30).log(), "relu"),
    "floor": (lambda x: torch.div(F.relu(x), 2**-5, rounding_mode="floor") * 2**-5, "relu"),
    "rounding_by_a_sum": (lambda x: (F.relu(x) + 2**23) - 2**23, "relu"),
    "small_offset_and_back": (lambda x: (F.relu(x) + 1) - 1, "relu"),
    "underflows_in_fp16": (lambda x: F.relu(x) * 2**-20 * 2**20, "relu"),
    "cast": (lambda x: F.relu(x).bfloat16().float(), "relu"),
    "cast_first": (lambda x: F.relu(x.half()).float(), None),
    "clipped": (lambda x: F.gelu(x).clamp(max=10), "gelu"),
    "tiny_leak": (lambda x: F.gelu(x) + 1e-9 * x, None),
    "steeper_leak": (lambda x: F.leaky_relu(x, 0.02), None),
    "quick_gelu": (lambda x: x * torch.sigmoid(1.702 * x), None),
    "three_digits": (lambda x: x * 0.5 * (1 + torch.erf(x * 0.707)), None),
    "undefined_at_zero": (lambda x: F.relu(x) ** 2 / x, None),
    "overflows": (lambda x: x * x.exp() / (1 + x.exp()), None),
    "read_twice": (lambda x: F.relu(x) + x.cos(), None),
}


@pytest.mark.parametrize(("formula", "name"), LOOKALIKES.values(), ids=LOOKALIKES)
def test_what_follows_or_only_resembles_an_activation_stays_in_the_graph(formula, name, graphs):
    assert activations_found(graphs, formula) == [name]
    (call,) = (node for node in graphs[-1].graph.nodes if "activation" in node.kwargs)
    (result,) = call.users
    assert all(user.op != "output" for user in result.users)
