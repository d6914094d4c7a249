"""Makes the operator and the random operands of a call."""

from collections.abc import Callable
from typing import Any

import torch
from calls import LAYER_NORM, Call
from torch import Tensor

from freenorm._calls.links import LinearNorm, NormLinear
from freenorm._calls.stages import NO_NORM, AddNorm, Linears, Norm, NormSaves
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator
from freenorm._reference.backward import NormalizedRows

DTYPE = torch.bfloat16

# From a request to the operator's arguments.
Arguments = Callable[[list[int]], tuple[Any, ...]]


def operator_of(call: Call) -> NativeOperator:
    operator: NativeOperator = getattr(operators, call.operation.name.lower())
    return operator


def arguments_of(call: Call, device: str) -> Arguments:
    make: Callable[[], Arguments] = getattr(_Operands(call, device), call.operation.name.lower())
    return make()


class _Operands:
    """Has a method for each `Operation`, with its name."""

    def __init__(self, call: Call, device: str) -> None:
        self._call, self._device = call, device
        self._stream_dtype = torch.float32 if call.residual_bytes == 4 else DTYPE

    def _normal(self, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=self._device, dtype=DTYPE).normal_(mean, std)

    def _x(self) -> Tensor:
        return self._normal(self._call.m, self._call.k)

    def _rows(self) -> Tensor:
        return self._normal(self._call.m, self._call.n)

    def _residual(self) -> Tensor | None:
        return self._rows().to(self._stream_dtype) if self._call.residual_bytes else None

    def _weight(self) -> Tensor:
        """Its shape is [n, k]."""
        k, n = self._call.k, self._call.n
        if self._call.is_transposed:
            return self._normal(k, n, std=k**-0.5).T
        return self._normal(n, k, std=k**-0.5)

    def _linears(self) -> Linears:
        weights = [self._weight() for _ in range(self._call.linears)]
        biases = [self._normal(self._call.n, std=0.1) for _ in weights if self._call.has_bias]
        return Linears(weights, biases)

    def _norm(self, width: int) -> Norm:
        call = self._call
        if not call.norm:
            return NO_NORM
        gain = self._normal(width, mean=1, std=0.1) if call.has_gain else None
        shift = self._normal(width, std=0.1) if call.has_shift else None
        return Norm(gain, shift, is_present=True, subtracts_mean=call.norm == LAYER_NORM, eps=1e-5)

    def norm_linear(self) -> Arguments:
        call, x = self._call, self._x()
        link = NormLinear(
            self._linears(),
            [],
            self._norm(call.k),
            call.activation,
            is_gated=call.is_gated,
            residual=self._residual(),
        )
        return lambda request: (x, link, request, call.saves)

    def linear_activation_backward(self) -> Arguments:
        call, grad, weight = self._call, self._x(), self._weight().T
        inputs = [self._rows() for _ in range(1 + call.is_gated)]
        sums_dtype = torch.float32 if call.has_bias else None
        return lambda request: (grad, weight, inputs, call.activation, request, sums_dtype)

    def linear_norm(self) -> Arguments:
        call, x = self._call, self._x()
        tail = AddNorm(
            self._norm(call.n),
            residual=self._residual(),
            post_residual=self._rows() if call.has_post_residual else None,
            sum_dtype=self._stream_dtype if call.returns_sum else None,
            output_dtype=DTYPE,
        )
        link = LinearNorm(self._linears(), tail)
        saved_rows = NormSaves(statistics=True, rows_dtype=DTYPE, is_normalized=True)
        return lambda request: (x, link, request, saved_rows if call.saves else NormSaves())

    def linear_norm_backward(self) -> Arguments:
        call = self._call
        rstd = torch.ones(call.m, device=self._device)
        rows = NormalizedRows(self._rows(), rstd, corrects_rounding=True)
        grads = [self._x() for _ in range(call.linears)]
        weights = [self._weight().T for _ in grads]
        norm, grad_sum = self._norm(call.n), self._residual()
        return lambda request: (rows, grads, weights, norm, grad_sum, self._stream_dtype, request)
