"""What the modules that can split their results into heads have in common."""

from typing import Any

from torch import Tensor, nn

from freenorm._calls import checks, heads
from freenorm._calls.checks import NormKind
from freenorm._calls.rope import RoPE
from freenorm.nn import _norms
from freenorm.nn._children import require_width
from freenorm.nn._norms import Norm
from freenorm.nn._parts import Parts


def _qk_norm(q_norm: Any, k_norm: Any, head_dim: int, x: Any) -> heads.QKNorm:
    """It is made on every call, as children may change."""
    found = []
    for name, norm in (("q_norm", q_norm), ("k_norm", k_norm)):
        require_width(f"{name}'s width", _norms.width_of(name, norm), "head_dim", head_dim)
        found.append(_norms.arguments_of(norm, x, name))
    query, key = found
    for setting in ("norm", "eps", "zero_centered"):
        if key[setting] != query[setting]:
            raise ValueError(
                f"k_norm has {setting} {key[setting]!r}; expected {query[setting]!r}, like q_norm"
            )
    affines = query["norm_weight"], key["norm_weight"], query["norm_bias"], key["norm_bias"]
    return heads.QKNorm(query["norm"], *affines, query["eps"], query["zero_centered"])


class WithHeads(nn.Module):
    """Its children `q_norm` and `k_norm` are None unless they are asked for."""

    activation: Any
    head_dim: int | None
    num_heads: tuple[int, int] | None
    q_norm: Norm | None
    k_norm: Norm | None

    def _add_heads(
        self,
        parts: Parts,
        head_dim: int | None,
        num_heads: tuple[int, int] | None,
        qk_norm: NormKind | None,
    ) -> None:
        checks.choice("qk_norm", qk_norm, checks.OPTIONAL_NORMS)
        self.head_dim = self.num_heads = self.q_norm = self.k_norm = None
        if head_dim is None:
            heads.require_no_heads(num_heads, qk_norm, None)
            return
        checks.require_absent("activation", self.activation, "head_dim is given")
        self.head_dim, self.num_heads = heads.checked_sizes(head_dim, num_heads)
        if qk_norm is not None:
            self.q_norm, self.k_norm = (parts.norm(qk_norm, head_dim) for _ in "qk")

    def _adopt_head_norms(self, q_norm: Norm | None, k_norm: Norm | None) -> None:
        if self.head_dim is None:
            checks.require_absent("q_norm", q_norm, "head_dim is None")
            checks.require_absent("k_norm", k_norm, "head_dim is None")
        elif q_norm is not None or k_norm is not None:
            _qk_norm(q_norm, k_norm, self.head_dim, None)
            self.q_norm, self.k_norm = q_norm, k_norm

    def _heads(self, x: Tensor, rope: RoPE | None) -> dict[str, Any]:
        """The arguments of the function."""
        if self.head_dim is None:
            return {} if rope is None else {"rope": rope}
        has_norm = self.q_norm is not None or self.k_norm is not None
        return {
            "head_dim": self.head_dim,
            "num_heads": self.num_heads,
            "qk_norm": _qk_norm(self.q_norm, self.k_norm, self.head_dim, x) if has_norm else None,
            "rope": rope,
        }

    def _describe_heads(self) -> str:
        sizes = {"head_dim": self.head_dim, "num_heads": self.num_heads}
        return "".join(f", {name}={value}" for name, value in sizes.items() if value is not None)
