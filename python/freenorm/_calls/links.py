"""The links of a forward pass. Each is one kernel's worth of stages, around one matrix product.

`AddNorm` is also a link by itself, with no product.
"""

from math import prod
from typing import Any, Literal, NamedTuple, TypedDict

import torch
from torch import Tensor

from freenorm._calls import checks
from freenorm._calls.arithmetic import promoted
from freenorm._calls.checks import Operands
from freenorm._calls.heads import HeadTransform
from freenorm._calls.stages import (
    NO_BRANCH,
    NO_NORM,
    AddNorm,
    Branch,
    Layer,
    Linears,
    Norm,
    NormResults,
    PerRow,
)
from freenorm._calls.tracing import is_known

Joined = Literal["gate_up", "up_gate"]
JOINED = ("gate_up", "up_gate", None)
_DECODE_ROWS = 64  # Up to here, `norm_linear` has a kernel that is made for few rows.


class LinearNorm(NamedTuple):
    """One linear layer, with the sum and the norm that follow it."""

    linears: Linears
    tail: AddNorm


class NormLinear(NamedTuple):
    """`activation(linear(norm(x))) + residual` for each linear layer."""

    linears: Linears
    terms: list[Tensor]  # Empty, or what `fold` made for each weight, in place of the biases.
    norm: Norm = NO_NORM
    activation: int = 0  # An index into `ACTIVATIONS`.
    is_gated: bool = False  # The one output is the first product times the second's activation.
    residual: PerRow | None = None  # Only for one layer, with no norm and no activation.
    sum_dtype: torch.dtype | None = None  # A residual's sum may be wider than the weight.

    def output_dtype(self) -> torch.dtype:
        return self.sum_dtype or self.linears.weights[0].dtype


class NormLinearHeads(NamedTuple):
    """`heads(linears(norm(x)))`: the queries, and any keys and values."""

    linears: Linears
    norm: Norm
    heads: HeadTransform


class LinearResults(NamedTuple):
    outputs: list[Tensor]
    # Empty unless they are saved. There is then one for each weight or, with heads, the normalized
    # heads and their rstd.
    preactivations: list[Tensor]


def outputs_of(results: LinearResults | NormResults) -> list[Tensor]:
    return list(results.outputs) if isinstance(results, LinearResults) else [results.output]


def with_outputs(results: LinearResults | NormResults, outputs: list[Tensor]) -> Any:
    if isinstance(results, LinearResults):
        return results._replace(outputs=outputs)
    return results._replace(output=outputs[0])


def with_seed(link: Any, seed: Tensor) -> Any:
    """Gives `seed` to the link's dropout, if it has one."""
    if isinstance(link, LinearNorm):
        return LinearNorm(link.linears, link.tail.with_seed(seed))
    return link.with_seed(seed) if isinstance(link, AddNorm) and link.branch.is_present() else link


def first_links(operands: Operands, link: NormLinear | NormLinearHeads) -> tuple[Any, ...]:
    """An affine for each sample cannot be folded into a weight, so its norm is a link by itself."""
    if not (operands.has_samples and link.norm.has_samples()):
        return (link,)
    norm = AddNorm.checked(operands, operands.width, link.norm)
    if isinstance(link, NormLinearHeads):
        return norm, NormLinearHeads(link.linears, NO_NORM, link.heads)
    return norm, NormLinear(link.linears, [], NO_NORM, link.activation, link.is_gated)


def is_wide_stream(operands: Operands, dtype: torch.dtype) -> bool:
    """Whether a sum is wider than the GEMM before it, and has too many rows for a decode kernel."""
    return dtype != operands.dtype and not is_known(prod(operands.x.shape[:-1]) <= _DECODE_ROWS)


def last_link(
    operands: Operands, layer: Linears, branch: Branch, residual: Tensor | None, dtype: torch.dtype
) -> NormLinear | LinearNorm:
    """`branch(layer(input)) + residual` in `dtype`. Only `linear_norm` fuses all such sums."""
    if branch is not NO_BRANCH or is_wide_stream(operands, dtype):
        return LinearNorm(layer, AddNorm(NO_NORM, residual, None, None, dtype, branch=branch))
    if residual is None:
        return NormLinear(layer, [])
    return NormLinear(layer, [], residual=residual, sum_dtype=dtype)


def checked_last_link(
    operands: Operands,
    layer: Linears,
    residual: Tensor | None,
    dropout: float,
    branch_scale: Tensor | None,
) -> NormLinear | LinearNorm:
    """A `last_link` whose residual promotes the result as in PyTorch, with or without autocast."""
    width = layer.width()
    if residual is not None:
        operands.rows("residual", residual, width)
    branch = Branch.checked(operands, width, dropout, branch_scale)
    return last_link(operands, layer, branch, residual, promoted(operands.dtype, residual))


class GateOptions(TypedDict, total=False):
    gate_weight: Tensor | None
    gate_bias: Tensor | None
    joined: Joined | None


def _halves(operands: Operands, joined: Layer, order: Joined) -> Linears:
    """The up projection and the gate, as views. Autograd joins their gradients with one `cat`."""
    whole = Linears.checked(operands, operands.width, joined)
    if whole.width() % 2 != 0:
        raise ValueError(
            f"up_weight has shape {list(joined.weight.shape)};"
            f" expected an even number of rows, as joined is {order!r}"
        )
    step = 1 if order == "up_gate" else -1
    biases = list(whole.biases[0].chunk(2))[::step] if whole.biases else []
    return Linears(list(whole.weights[0].chunk(2))[::step], biases)


def checked_mlp(
    operands: Operands,
    up: tuple[Tensor, Tensor | None],
    gate: tuple[Tensor | None, Tensor | None],
    down: tuple[Tensor, Tensor | None],
    joined: Joined | None,
) -> tuple[Linears, Linears]:
    """From each layer's weight and bias, makes the layers on each side of the activation."""
    layer = Layer(*up, "up_%s")
    if joined is not None:
        checks.choice("joined", joined, JOINED)
        checks.require_absent("gate_weight", gate[0], f"joined is {joined!r}")
        checks.require_absent("gate_bias", gate[1], f"joined is {joined!r}")
        first = _halves(operands, layer, joined)
    elif gate[0] is not None:
        operands.weight("up_weight", up[0], operands.width)
        operands.factor("gate_weight", gate[0], up[0].shape)
        first = Linears.checked(operands, operands.width, layer, Layer(*gate, "gate_%s"))
    else:
        checks.require_absent("gate_bias", gate[1], "gate_weight is None")
        first = Linears.checked(operands, operands.width, layer)
    second = Linears.checked(operands, first.width(), Layer(*down, "down_%s"), source="up_weight")
    return first, second


def hidden_link(up: Linears, activation: str | None, norm: Norm = NO_NORM) -> NormLinear:
    """An MLP's first link, in which a second layer is the gate."""
    return NormLinear(up, [], norm, checks.activation(activation), is_gated=len(up.weights) == 2)


def require_input_width(operands: Operands, down: Linears, reason: str) -> None:
    """For an MLP to whose result the input is added."""
    if down.width() != operands.width:
        shape = list(down.weights[0].shape)
        expected = [operands.width, shape[1]]
        raise ValueError(f"down_weight has shape {shape}; expected {expected}, as {reason}")
