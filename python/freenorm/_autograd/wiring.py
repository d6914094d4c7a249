"""Regroups the stages of a chain's forward links into its backward links."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from torch import Tensor

from freenorm._autograd.ends import BareInput, LastActivation
from freenorm._autograd.heads import LastHeads
from freenorm._autograd.linears import ActivationThenLinear, FirstLinears
from freenorm._autograd.link import BackwardLink, Inputs, Links
from freenorm._autograd.norm_then_linears import FirstNormThenLinears, InnerNormThenLinears
from freenorm._autograd.sums import LastNorm, LastSum, StreamingNormThenLinears
from freenorm._calls.arithmetic import promoted
from freenorm._calls.links import LinearNorm, NormLinear, NormLinearHeads
from freenorm._calls.stages import AddNorm


def _first(inputs: Inputs, x: Tensor, link: Any) -> BackwardLink:
    if isinstance(link, AddNorm):
        return BareInput(inputs)
    if not isinstance(link, LinearNorm) and link.norm.is_present:
        terms = link.terms if isinstance(link, NormLinear) else ()
        return FirstNormThenLinears(inputs, x, link.norm, link.linears, terms)
    return FirstLinears(inputs, x, link.linears)


def _between(
    inputs: Inputs, x: Tensor, before: BackwardLink, link: Any, after: Any
) -> BackwardLink:
    """The link of the stage with which `link` ends, and of the linear layers of the one `after`."""
    assert isinstance(after, LinearNorm) or not after.norm.is_present
    if isinstance(link, NormLinear):
        assert link.residual is None
        return ActivationThenLinear(inputs, before, link, after.linears)
    stage = link if isinstance(link, AddNorm) else link.tail
    assert stage.post_residual is None
    is_wide = promoted(stage.output_dtype, stage.residual) != stage.output_dtype
    if stage is link or is_wide or not stage.is_plain():
        return StreamingNormThenLinears(inputs, x, before, stage, after.linears)
    return InnerNormThenLinears(inputs, x, before, stage, after.linears)


def backward_links(inputs: Inputs, x: Tensor, links: Sequence[Any], _request: list[int]) -> Links:
    """One link for the input, and one for the stage with which each forward link ends.

    Between two linear layers there is room for one stage: a sum and a norm, or an activation.
    """
    found = [_first(inputs, x, links[0])]
    for link, after in pairwise(links):
        found.append(_between(inputs, x, found[-1], link, after))
    last = links[-1]
    if isinstance(last, NormLinear):
        return [*found, LastActivation(inputs, found[-1], last)]
    if isinstance(last, NormLinearHeads):
        return [*found, LastHeads(inputs, found[-1], last)]
    stage = last if isinstance(last, AddNorm) else last.tail
    return [*found, (LastNorm if stage.norm.is_present else LastSum)(inputs, found[-1], stage, x)]
