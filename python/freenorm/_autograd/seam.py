"""The chain of a norm between two linear layers, which has a second form for inference.

As a rule the first GEMM writes the sum and its norm, and the second is plain. In the split form the
first GEMM writes only the sum, and the second normalizes that as it reads it.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache
from math import prod
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from freenorm import _plan
from freenorm._autograd.chain import Chain, LinkSequence, needs_gradients
from freenorm._calls.autocast import NO_CASTS, Casts
from freenorm._calls.links import LinearNorm, NormLinear
from freenorm._calls.stages import AddNorm, Linears, Norm, NormResults
from freenorm._calls.tracing import traced
from freenorm._ops import operators

_WHOLE = LinkSequence("whole_seam", [operators.linear_norm, operators.norm_linear])
_SPLIT = LinkSequence("split_seam", [operators.norm_linear, operators.norm_linear])


def _split_links(first: LinearNorm, second: NormLinear) -> tuple[NormLinear, NormLinear]:
    return (
        NormLinear(first.linears, [], residual=first.tail.residual),
        NormLinear(second.linears, [], first.tail.norm, second.activation),
    )


def _why_not_split(x: Tensor, links: Sequence[Any]) -> str | None:
    """The split form normalizes the sum as it is stored, and saves nothing for a backward pass."""
    tail = links[0].tail
    if tail.residual is None or tail.sum_dtype != x.dtype:
        return "the call does not return a sum with a residual in the weights' dtype"
    if not tail.is_plain():
        return "the call has a branch, or an affine for each sample"
    return "the call needs gradients" if needs_gradients(x, links) else None


def _bias_of(layer: Linears) -> Tensor | None:
    return layer.biases[0] if layer.biases else None


class _Problem(NamedTuple):
    """What the choice of a form depends on. A size that depends on data is None."""

    sizes: tuple[Any, ...]  # M, K, N and P.
    device: torch.device
    dtype: torch.dtype
    vector_dtypes: tuple[torch.dtype | None, ...]  # Both biases, and the norm's gain and bias.
    subtracts_mean: bool
    activation: int
    sm_carveout: int | None
    stream: int | None  # That of a green context has fewer SMs.

    @staticmethod
    def of(x: Tensor, first: LinearNorm, second: NormLinear) -> "_Problem":
        """A symbolic size stands for its value in the traced call, and gets no guard."""
        (*rows, k), (p, n), norm = x.shape, second.linears.weights[0].shape, first.tail.norm
        vectors = _bias_of(first.linears), _bias_of(second.linears), norm.weight, norm.bias
        has_stream = x.is_cuda and torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        return _Problem(
            (traced(prod(rows)), traced(k), traced(n), traced(p)),
            x.device,
            x.dtype,
            tuple([None if vector is None else vector.dtype for vector in vectors]),
            norm.subtracts_mean,
            second.activation,
            torch._C._get_sm_carveout_experimental(),
            torch._C._cuda_getCurrentRawStream(x.get_device()) if has_stream else None,
        )

    def stand_ins(self) -> tuple[Tensor, tuple[LinearNorm, NormLinear]]:
        """The input and the links of such a call. Their tensors take next to no memory."""

        def tensor(*shape: int, dtype: torch.dtype | None = self.dtype) -> Any:
            if dtype is None:
                return None
            return torch.empty((), dtype=dtype, device=self.device).expand(shape)

        def layer(inputs: int, outputs: int, bias: torch.dtype | None) -> Linears:
            return Linears([tensor(outputs, inputs)], [tensor(outputs, dtype=bias)] if bias else [])

        (m, k, n, p), (bias1, bias2, gain, shift) = self.sizes, self.vector_dtypes
        affine = tensor(n, dtype=gain), tensor(n, dtype=shift)
        norm = Norm(*affine, is_present=True, subtracts_mean=self.subtracts_mean)
        tail = AddNorm(norm, tensor(m, n), None, sum_dtype=self.dtype, output_dtype=self.dtype)
        second = NormLinear(layer(n, p, bias2), [], activation=self.activation)
        return tensor(m, k), (LinearNorm(layer(k, n, bias1), tail), second)


@lru_cache(maxsize=4096)
def is_split_faster(problem: _Problem) -> bool:
    """A split form whose norm would be a kernel of its own is never taken."""
    if None in problem.sizes or not operators.norm_linear.can_plan_on(problem.device):
        return False
    with _disable_current_modes():  # The planner takes real tensors, even while a call is traced.
        x, links = problem.stand_ins()
        whole, split = _WHOLE.plan(x, links, []), _SPLIT.plan(x, _split_links(*links), [])
    return split.fused and split.microseconds < whole.microseconds


def _splits(x: Tensor, links: Sequence[Any], request: list[int]) -> bool:
    if not request:
        return not _why_not_split(x, links) and is_split_faster(_Problem.of(x, *links))
    if not _plan.asks_to_split(request):
        return False
    if reason := _why_not_split(x, links):
        raise RuntimeError(f"the request asks for the split form, but {reason}")
    return True


class Seam(Chain):
    """Its links are a `LinearNorm`, and a `NormLinear` with no norm."""

    def __init__(self, name: str) -> None:
        super().__init__(name, first=operators.linear_norm, second=operators.norm_linear)

    def run(
        self, x: Tensor, links: Sequence[Any], request: list[int], casts: Casts = NO_CASTS
    ) -> list[Any]:
        if not _splits(x, links, request):
            return super().run(x, links, request, casts)
        first, second = _SPLIT.run(x, _split_links(*links), request)
        (total,) = first.outputs
        return [NormResults(output=total, sum=total), second]

    def plan(self, x: Tensor, links: Sequence[Any], request: list[int]) -> _plan.Plan:
        if not _splits(x, links, request):
            return super().plan(x, links, request)
        cause = "was requested" if request else "is expected to be faster at this shape"
        reason = f"the split form, in which the second GEMM normalizes the sum, {cause}"
        return replace(_SPLIT.plan(x, _split_links(*links), request), reason=reason)
