"""A checked attention call, which chooses among our kernels, SDPA and other operators."""

from typing import Any

from torch import Tensor

from freenorm import _plan
from freenorm._attention import backward, mask, operator, sdpa
from freenorm._attention.batching import Sequences
from freenorm._attention.stages import NormAttention
from freenorm._autograd.chain import Chain, ChainCall, make_differentiable, needs_gradients
from freenorm._calls.checks import Operands
from freenorm._calls.dropout import Dropout
from freenorm._calls.nested import is_nested
from freenorm._ops import library

HEAD_SIZES = range(8, 257, 8)
WIDEST_STREAM = 8192  # One block of the streaming kernels holds a whole token.

make_differentiable(operator.attention, backward.backward_links)
_CHAIN = Chain(
    "attention", wiring=backward.backward_links, merger=Sequences(), link=operator.attention
)


def _beyond_the_kernels(q: Tensor, link: NormAttention) -> str | None:
    heads, size = q.shape[-2:]
    if size % HEAD_SIZES.step != 0 or size >= HEAD_SIZES.stop:
        return "the kernels take only a head size that is a multiple of 8, up to 256"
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
        found = super().unsupported_reason() or _beyond_the_kernels(self.x, self.links[0])
        if found and path not in ("fastest", "unfused"):
            raise RuntimeError(f"the requested path, {path}, cannot take this call: {found}")
        return found

    def request(self) -> list[int]:
        return _plan.for_attention(_plan.request)

    def why_sdpa(self) -> str | None:
        """Why SDPA is to take the call, or None if it is not."""
        q, (link,), path = self.x, self.links, _plan.path_of(_plan.request)
        if not (link.attention.is_softmax and q.is_cuda and path in ("fastest", "unfused")):
            return None
        k, has_norms = link.attention.k, link.has_norm()
        if self.unsupported_reason() or q.dim() != 4 or k.dim() != 4:
            return None
        if path == "fastest" and library.is_hopper(q) and q.shape[3] <= sdpa.LARGEST_HOPPER_HEAD:
            # With a norm, ours is one kernel in place of four.
            reason = (
                None
                if has_norms
                else sdpa.why_faster_than_hopper(
                    q.shape,
                    k.shape,
                    trains=needs_gradients(q, self.links),
                    masks=False,
                    drops=False,
                    has_norms=False,
                )
            )
        else:
            reason = sdpa.why_faster_than_portable(k.shape, has_norms=has_norms)
        return reason if reason and sdpa.means_the_same(q, link.attention) else None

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
