"""An attention call whose softmax goes to SDPA, with our streaming norms around it."""

from torch import Tensor

from freenorm._attention import sdpa
from freenorm._attention.call import AttentionCall
from freenorm._calls.autocast import without_autocast
from freenorm._calls.operation import Call
from freenorm._calls.stages import Norm
from freenorm._functional.norms import checked_norm
from freenorm._plan import Plan


def _normalized(heads: Tensor, norm: Norm, residual: Tensor | None = None) -> Tensor:
    if not norm.is_present:
        return heads if residual is None else heads + residual
    rows = heads.flatten(-2)
    added = None if residual is None else residual.flatten(-2)
    normalized: Tensor = checked_norm(rows, norm, added).run()
    return normalized.view(heads.shape)


class _SdpaCall(Call[Tensor]):
    def __init__(self, call: AttentionCall, reason: str) -> None:
        self._q, (self._link,), self._reason = call.x, call.links, reason

    def run(self) -> Tensor:
        q, link = self._q, self._link
        with without_autocast(q):
            n = _normalized(q, link.pre_norm)
            attended = sdpa.attended(n, link.attention)
            output = _normalized(attended, link.post_norm, n if link.inner_residual else None)
            return (output + q).contiguous() if link.outer_residual else output

    def plan(self) -> Plan:
        around = ", between streaming norms" if self._link.has_norm() else ""
        return Plan(False, f"scaled_dot_product_attention{around}", self._reason)


def or_with_sdpa(call: AttentionCall) -> Call[Tensor]:
    reason = call.why_sdpa()
    return call if reason is None else _SdpaCall(call, reason)
