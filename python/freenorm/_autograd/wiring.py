"""Regroups the stages of a chain's forward links into its backward links."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from freenorm._autograd.ends import BareInput, LastActivation, LastNorm
from freenorm._autograd.linears import ActivationThenLinear, FirstLinears
from freenorm._autograd.link import BackwardLink, Inputs, Links
from freenorm._autograd.norm_then_linears import FirstNormThenLinears, InnerNormThenLinears
from freenorm._calls.links import LinearNorm, NormLinear
from freenorm._calls.stages import AddNorm


def _first(inputs: Inputs, x: Tensor, link: AddNorm | LinearNorm | NormLinear) -> BackwardLink:
    if isinstance(link, AddNorm):
        return BareInput(inputs)
    if isinstance(link, NormLinear) and link.norm.is_present:
        return FirstNormThenLinears(inputs, x, link)
    return FirstLinears(inputs, x, link.linears)


def backward_links(inputs: Inputs, x: Tensor, links: Sequence[Any], _request: list[int]) -> Links:
    """One link for the input, and one for the stage with which each forward link ends.

    Between two linear layers there is room for one stage: a sum and a norm, or an activation.
    """
    found = [_first(inputs, x, links[0])]
    for link, after in pairwise(links):
        assert isinstance(after, LinearNorm) or not after.norm.is_present
        if isinstance(link, LinearNorm):
            assert link.tail.post_residual is None
            found.append(InnerNormThenLinears(inputs, x, found[-1], link.tail, after.linears))
        else:
            assert link.residual is None
            found.append(ActivationThenLinear(inputs, found[-1], link, after.linears))
    last = links[-1]
    if isinstance(last, NormLinear):
        return [*found, LastActivation(inputs, found[-1], last)]
    return [
        *found,
        LastNorm(inputs, found[-1], last if isinstance(last, AddNorm) else last.tail, x),
    ]
