"""The chains of a function whose first or last link depends on the options of a call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from freenorm._autograd.chain import Chain, ChainCall
from freenorm._calls.checks import Operands
from freenorm._calls.links import LinearNorm
from freenorm._ops import operators
from freenorm._ops.operator import NativeOperator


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
        self._chains: dict[tuple[int, bool], Chain] = {}
        for is_norm_apart in (False, True)[: 1 + begins_with_norm]:
            for ending in endings:
                links: Any = {"first": operators.norm} if is_norm_apart else {}
                links |= dict.fromkeys(roles, operators.norm_linear) | {roles[-1]: ending}
                form = "_after_norm" * is_norm_apart + "_with_sum" * (ending is not endings[0])
                key = len(links), ending is operators.linear_norm
                self._chains[key] = Chain(name, form=form, **links)

    def call(self, operands: Operands, x: Tensor, *links: Any) -> ChainCall[Any]:
        chain = self._chains[len(links), isinstance(links[-1], LinearNorm)]
        return ChainCall(chain, operands, x, *links)
