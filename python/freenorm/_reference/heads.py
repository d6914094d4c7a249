"""The projection into heads, and the backward pass of its norms and its rotation."""

from typing import NamedTuple

import torch
from torch import Tensor

from freenorm._calls.arithmetic import as_rows, rounded, rounded_if, widened
from freenorm._calls.autocast import without_autocast
from freenorm._calls.heads import HeadTransform
from freenorm._calls.links import LinearResults, NormLinearHeads
from freenorm._calls.stages import Norm, PerRow


def norm_linear_heads(
    x: PerRow, link: NormLinearHeads, request: list[int], saves: bool
) -> LinearResults:
    """If it `saves`, it also returns the normalized queries and keys, and their rstd."""
    heads, dtype, saved = link.heads, link.linears.weights[0].dtype, []
    with without_autocast(x):
        parts = heads.split(link.linears, link.linears.apply(link.norm.apply(widened(x))))
        if saves:
            normalized, _, rstd = heads.query_norm.normalized(torch.cat(parts[:2], -2))
            saved = [rounded(normalized, dtype), rstd.squeeze(-1).contiguous()]
        return LinearResults([rounded(each, dtype) for each in heads.apply(parts)], saved)


class HeadGradDtypes(NamedTuple):
    """A gradient is found only if it has a dtype."""

    query_gain: torch.dtype | None = None
    query_shift: torch.dtype | None = None
    key_gain: torch.dtype | None = None
    key_shift: torch.dtype | None = None
    sums: torch.dtype | None = None


class HeadGrads(NamedTuple):
    products: list[Tensor]  # A matrix for each gradient or, for a joined weight, one for all.
    query_gain: Tensor | None
    query_shift: Tensor | None
    key_gain: Tensor | None
    key_shift: Tensor | None
    sums: Tensor | None  # Those down the columns of all the products, side by side.


def _through_norm(grad: Tensor, saved: Tensor, rstd: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
    """The product's gradient, and the normalized heads.

    The saved heads were rounded. Normalizing them again makes the gradient exact for the product
    that they stand for.
    """
    rstd = rstd.unsqueeze(-1)
    centered = saved - saved.mean(-1, keepdim=True) if norm.subtracts_mean else saved
    variance = centered.square().mean(-1, keepdim=True) + norm.eps * rstd.square()
    correction = torch.rsqrt(variance + torch.finfo(torch.float32).tiny)
    normalized, grad = centered * correction, norm.scaled(grad)
    result = grad - normalized * (grad * normalized).mean(-1, keepdim=True)
    if norm.subtracts_mean:
        result = result - grad.mean(-1, keepdim=True)
    return result * (rstd * correction), normalized


def heads_backward(
    grad_query: Tensor,
    other_grads: list[Tensor],
    heads: HeadTransform,
    saved: list[Tensor],
    dtypes: HeadGradDtypes,
) -> HeadGrads:
    """`other_grads` are those of any keys and values. `saved` is from `norm_linear_heads`."""
    with without_autocast(grad_query):
        grads = [widened(each) for each in (grad_query, *other_grads)]
        affines: list[Tensor | None] = [None] * 4
        counts = [heads.query_heads, heads.key_heads]
        for kind, norm in enumerate(heads.norms()[: len(grads)]):
            grads[kind] = grad = heads.rotation.apply(grads[kind], undoes=True)
            if norm.is_present:
                rows = widened(torch.split(saved[0], counts, -2)[kind])
                rstd = torch.split(saved[1], counts, -1)[kind]
                grads[kind], normalized = _through_norm(grad, rows, rstd, norm)
                for index, terms in enumerate([grad * normalized, grad], 2 * kind):
                    affines[index] = rounded_if(as_rows(terms).sum(0), dtypes[index])
        products = [each.flatten(-2) for each in grads]
        sums = rounded_if(torch.cat([as_rows(each).sum(0) for each in products]), dtypes.sums)
        products = [torch.cat(products, -1)] if heads.is_joined else products
        return HeadGrads._make([[rounded(it, grad_query.dtype) for it in products], *affines, sums])
