"""The nodes that end in a norm. With no GEMM after it, its backward pass is a streaming kernel."""

from typing import Any

import torch
from torch import Tensor

from freenorm._autograd.node import Gradients, Node, Tensors, any_wanted, wanted
from freenorm._autograd.steps import FirstLinear, NormGradients, NormStep, Rows, column_sums
from freenorm._calls.stages import LinearNormCall, MLPNormCall, NormCall
from freenorm._ops import operators as _operators


def sum_dtype(x: Tensor, residual: Tensor | None) -> torch.dtype:
    return x.dtype if residual is None else torch.promote_types(x.dtype, residual.dtype)


class LastNorm:
    """The norm of `term + bias + residual`."""

    def __init__(
        self,
        call: NormCall | LinearNormCall | MLPNormCall,
        term_dtype: torch.dtype | None,
        is_normalized: bool,
        bias: Tensor | None = None,
    ) -> None:
        self._is_normalized = is_normalized
        self._step = NormStep(call.subtracts_mean, call.eps, call.zero_centered)
        self._residual_dtype = wanted(call.residual)
        self._dtypes = (
            term_dtype,
            None if self._residual_dtype == term_dtype else self._residual_dtype,
            wanted(call.norm_weight),
            wanted(call.norm_bias),
            wanted(bias),
        )

    @classmethod
    def after_gemm(
        cls, call: LinearNormCall | MLPNormCall, term_dtype: torch.dtype | None, bias: Tensor | None
    ) -> "LastNorm":
        """A GEMM keeps the normalized rows, or the sum if that is wider."""
        return cls(call, term_dtype, sum_dtype(call.x, call.residual) == call.x.dtype, bias)

    def gradients(self, saved: Tensors, grads: Tensors) -> NormGradients:
        """From those of the output, the sum, the kept rows, the mean and the rstd.

        `saved` has the last three, and the gain. `input` is the term's gradient, and `input_copy`
        the residual's.
        """
        values, mean, rstd, norm_weight = saved
        rows = Rows.of(values, mean, rstd, self._is_normalized)
        grad, grad_sum, *kept_grads = grads
        if rows is None:  # Then at most the norm's bias has a gradient.
            shift = None if grad is None or self._dtypes[3] is None else column_sums(grad)
            return NormGradients(None, None, None, shift, None)
        found = self._step.gradients(
            torch.zeros_like(rows.values) if grad is None else grad,
            rows,
            norm_weight,
            self._step.with_kept(grad_sum, rows, *kept_grads),
            self._dtypes,
        )
        if grad is None:
            found = found._replace(norm_bias=None)
        is_shared = self._residual_dtype == self._dtypes[0]
        return found._replace(input_copy=found.input) if is_shared else found


class Norm(Node):
    """Saves its input or, where a residual would make that two tensors, the normalized rows."""

    operator = _operators.norm
    call_type = NormCall

    @staticmethod
    def keeps(call: NormCall) -> tuple[Any, ...]:
        if not any_wanted(call.x, call.norm_weight, call.residual):
            return ()
        return True, None if call.residual is None else sum_dtype(call.x, call.residual)

    def save(self, call: NormCall, results: Tensors) -> Tensors:
        _, _, normalized, mean, rstd = results
        self._norm = LastNorm(call, wanted(call.x), is_normalized=normalized is not None)
        values = call.x if normalized is None and rstd is not None else normalized
        return values, mean, rstd, call.norm_weight

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        found = self._norm.gradients(saved, grads)
        return {
            "x": found.input,
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
            "residual": found.input_copy,
        }


class LinearNorm(Node):
    """Saves the normalized rows or, with an fp32 residual, a copy of the sum."""

    operator = _operators.linear_norm
    call_type = LinearNormCall

    @staticmethod
    def keeps(call: LinearNormCall) -> tuple[Any, ...]:
        if not any_wanted(call.x, call.weight, call.bias, call.norm_weight, call.residual):
            return ()
        return True, sum_dtype(call.x, call.residual)

    def save(self, call: LinearNormCall, results: Tensors) -> Tensors:
        self._linear = FirstLinear(call.x, call.weight)
        self._norm = LastNorm.after_gemm(call, self._linear.grad_dtype, call.bias)
        self._passes_on = any_wanted(call.post_residual)
        return *results[2:], call.norm_weight, *self._linear.saved(call.x, call.weight)

    def backward(self, saved: Tensors, grads: Tensors) -> Gradients:
        *of_norm, x, weight = saved
        found = self._norm.gradients(of_norm, grads)
        grad_x, grad_weight = self._linear.gradients(found.input, x, weight)
        return {
            "x": grad_x,
            "weight": grad_weight,
            "bias": found.bias,
            "norm_weight": found.norm_weight,
            "norm_bias": found.norm_bias,
            "residual": found.input_copy,
            "post_residual": grads[0] if self._passes_on else None,
        }
