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

from freenorm import _plan
from freenorm._autograd.chain import Chain, LinkSequence, needs_gradients
from freenorm._calls.links import LinearNorm, NormLinear
from freenorm._calls.stages import NormResults
from freenorm._calls.tracing import traced
from freenorm._ops import operators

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
    return "the call needs gradients" if needs_gradients(x, links) else None


class _Problem(NamedTuple):
    """What the choice of a form depends on. A size that depends on data is None."""

    sizes: tuple[Any, ...]  # M, K, N and P.
    device: torch.device
    dtype: torch.dtype
    vector_dtypes: tuple[torch.dtype | None, ...]  # Both biases, and the norm's gain and bias.
    subtracts_mean: bool
    activation: int
    sm_carveout: int | None

    @staticmethod
    def of(x: Tensor, first: LinearNorm, second: NormLinear) -> "_Problem":
        """A symbolic size stands for its value in the traced call, and gets no guard."""
        (*rows, k), (p, n), norm = x.shape, second.linears.weights[0].shape, first.tail.norm
        biases = first.linears.biases or [None], second.linears.biases or [None]
        vectors = *biases[0], *biases[1], norm.weight, norm.bias
        return _Problem(
            (traced(prod(rows)), traced(k), traced(n), traced(p)),
            x.device,
            x.dtype,
            tuple([None if vector is None else vector.dtype for vector in vectors]),
            norm.subtracts_mean,
            second.activation,
            torch._C._get_sm_carveout_experimental(),
        )


@lru_cache(maxsize=4096)
def _is_split_faster(problem: _Problem) -> bool:
    if None in problem.sizes or problem.device.type != "cuda":
        return False
    m, _, _, p = problem.sizes
    return bool(m <= 64 or 2 * m > 4 * p)


def _splits(x: Tensor, links: Sequence[Any], request: list[int]) -> bool:
    if request and not _plan.asks_to_split(request):
        return False
    reason = _why_not_split(x, links)
    if request and reason:
        raise RuntimeError(f"the request asks for the split form, but {reason}")
    return not reason and (bool(request) or _is_split_faster(_Problem.of(x, *links)))


class Seam(Chain):
    """Its links are a `LinearNorm`, and a `NormLinear` with no norm."""

    def __init__(self, name: str) -> None:
        super().__init__(name, first=operators.linear_norm, second=operators.norm_linear)

    def run(self, x: Tensor, links: Sequence[Any], request: list[int]) -> list[Any]:
        if not _splits(x, links, request):
            return super().run(x, links, request)
        first, second = _SPLIT.run(x, _split_links(*links), request)
        (total,) = first.outputs
        return [NormResults(output=total, sum=total, rows=None, mean=None, rstd=None), second]

    def plan(self, x: Tensor, links: Sequence[Any], request: list[int]) -> _plan.Plan:
        if not _splits(x, links, request):
            return super().plan(x, links, request)
        cause = "was requested" if request else "is expected to be faster at this shape"
        reason = f"the split form, in which the second GEMM normalizes the sum, {cause}"
        return replace(_SPLIT.plan(x, _split_links(*links), request), reason=reason)
