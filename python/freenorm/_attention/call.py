"""A checked attention call, which chooses between the kernels and PyTorch's operators."""

from typing import Any

from torch import Tensor

from freenorm import _plan
from freenorm._attention import backward, mask, operator
from freenorm._attention.batching import Sequences
from freenorm._attention.stages import NormAttention
from freenorm._autograd.chain import Chain, ChainCall, make_differentiable
from freenorm._calls.checks import Operands
from freenorm._calls.dropout import Dropout
from freenorm._calls.nested import is_nested
from freenorm._ops import library

HEAD_SIZES = range(8, 129, 8)
WIDEST_STREAM = 8192  # One block of the streaming kernels holds a whole token.

make_differentiable(operator.attention, backward.backward_links)
_CHAIN = Chain(
    "attention", wiring=backward.backward_links, merger=Sequences(), link=operator.attention
)


def _beyond_the_kernels(q: Tensor, link: NormAttention) -> str | None:
    heads, size = q.shape[-2:]
    if size % HEAD_SIZES.step != 0 or size >= HEAD_SIZES.stop:
        return "the kernels take only a head size that is a multiple of 8, up to 128"
    if not library.is_hopper(q):
        return "the attention kernels need a Hopper GPU"
    if link.is_wide(q):
        is_held = heads * size <= WIDEST_STREAM
        return None if is_held else f"an fp32 stream may be at most {WIDEST_STREAM} wide"
    return None


class AttentionCall(ChainCall[Tensor]):
    def __init__(self, given_q: Tensor, operands: Operands, link: NormAttention) -> None:
        q = operands.x
        is_stream = link.pre_norm.is_present or link.inner_residual or link.outer_residual
        q = q.float() if is_stream and q.dtype != operands.dtype else operands.cast(q)
        super().__init__(_CHAIN, operands, q, link)
        self.nested_like = given_q if is_nested(given_q) else None

    def unsupported_reason(self) -> str | None:
        path = _plan.path_of(_plan.request)
        if path == "unfused":
            return "the unfused path was requested"
        found = super().unsupported_reason() or _beyond_the_kernels(self.x, self.links[0])
        if found and path != "fastest":
            raise RuntimeError(f"the requested path, {path}, cannot take this call: {found}")
        return found

    def _with(self, **changes: Any) -> tuple[NormAttention]:
        (link,) = self.links
        return (NormAttention(link.attention._replace(**changes), *link[1:]),)

    def seeded(self, seed: Tensor) -> tuple[NormAttention]:
        return self._with(dropout=Dropout(self.links[0].attention.dropout.rate, seed))

    def run(self) -> Any:
        attention = self.links[0].attention
        is_whole = attention.mask is not None and attention.mask_blocks is None
        if is_whole and not self.unsupported_reason():
            self.links = self._with(mask_blocks=mask.blocks_of(attention.mask))
        return super().run()

    def kernel_input(self) -> Tensor:
        q: Tensor = self.links[0].attention.for_each_sequence(self.x)
        return q
