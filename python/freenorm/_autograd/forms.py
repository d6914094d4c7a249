"""The chains of a function whose first or last link depends on the options of a call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.checks import Operands
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator

# What each ending adds to the name of a chain.
_SUFFIXES = {
    operators.norm_linear: "",
    operators.linear_norm: "_with_sum",
    operators.norm_linear_heads: "_with_heads",
}


class Forms:
    """Has a chain for each grouping that `first_links` and `last_link` can give."""

    def __init__(
        self,
        name: str,
        roles: Sequence[str],
        *,
        endings: Sequence[NativeOperator] = (operators.norm_linear, operators.linear_norm),
        begins_with_norm: bool = False,
    ) -> None:
        """`roles` name the GEMMs. The last is one of the `endings`, and any other `norm_linear`."""
        self._chains: dict[tuple[int, type], Chain] = {}
        for is_norm_apart in (False, True)[: 1 + begins_with_norm]:
            for ending in endings:
                links: Any = {"first": operators.norm} if is_norm_apart else {}
                links |= dict.fromkeys(roles, operators.norm_linear) | {roles[-1]: ending}
                form = "_after_norm" * is_norm_apart + _SUFFIXES[ending] * (
                    ending is not endings[0]
                )
                key = len(links), ending.parameters["link"]
                self._chains[key] = Chain(name, form=form, **links)

    def call(self, operands: Operands, x: Tensor, *links: Any) -> ChainCall[Any]:
        chain = self._chains[len(links), type(links[-1])]
        return ChainCall(chain, operands, x, *links)
