"""Dropout as an operator for the references. It saves only its seed, and is its own derivative."""

from typing import Any

import torch
from torch import Tensor

from freenorm._calls.dropout import Dropout
from freenorm._ops import compiler, library
from freenorm._ops.operator import Operator
from freenorm._ops.operators import dropout_factors

_OPERATOR = Operator("dropout", {"rows": Tensor, "dropout": Dropout}, Tensor)


def _run(rows: Tensor, dropout: Dropout) -> Tensor:
    has_kernel = rows.dtype == torch.float32 and not library.unsupported_reason(rows, torch.half)
    factors: Tensor = (dropout_factors if has_kernel else dropout_factors.reference)(rows, dropout)
    return factors.mul_(rows)


def _save(ctx: Any, inputs: tuple[Tensor, float, Tensor], output: Tensor) -> None:
    _, ctx.rate, seed = inputs
    ctx.save_for_backward(seed)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return Dropout(ctx.rate, *ctx.saved_tensors).apply(grad), None, None


torch.library.impl(_OPERATOR.name, "default", _OPERATOR.structured(_run))
compiler.register_fake(_OPERATOR.name, lambda rows, *_: rows.new_empty(rows.shape))
torch.library.register_autograd(_OPERATOR.name, _backward, setup_context=_save)
