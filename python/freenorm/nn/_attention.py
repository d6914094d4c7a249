"""Attention between two norms."""

from typing import Any, Literal

import torch
from torch import Tensor, nn

from freenorm._attention.mask import ReducedMask
from freenorm._calls.activations import ActivationName
from freenorm._calls.arithmetic import widened
from freenorm._calls.checks import NormKind
from freenorm._calls.operation import OPERATIONS
from freenorm._functional.attention import flash_norm_attention
from freenorm.nn import _norms
from freenorm.nn._children import Device, Fused, parameter, require_width, size
from freenorm.nn._norms import Norm
from freenorm.nn._parts import Parts

_OPTIONS = (
    "activation",
    "scale",
    "causal",
    "window",
    "dropout",
    "inner_residual",
    "outer_residual",
)


def _gain(norm: Norm) -> Tensor | None:
    weight = parameter(norm, "weight")
    return 1 + widened(weight) if _norms.is_zero_centered(norm) else weight


def _require_fusable(pre_norm: Norm | None, post_norm: Norm | None, dtype: Any) -> None:
    width = None if pre_norm is None else _norms.width_of("pre_norm", pre_norm)
    if post_norm is None:
        return
    if not isinstance(post_norm, nn.RMSNorm):
        raise TypeError(f"post_norm is a {type(post_norm).__name__}; expected an nn.RMSNorm")
    found = _norms.width_of("post_norm", post_norm)
    if pre_norm is not None and width is not None:
        require_width("post_norm's width", found, "pre_norm", width)
        if _norms.eps_of(post_norm, dtype) != _norms.eps_of(pre_norm, dtype):
            raise ValueError(
                f"post_norm.eps is {post_norm.eps}; expected {pre_norm.eps}, like pre_norm's,"
                " as flash_norm_attention has one eps for both"
            )


class FlashNormAttention(Fused):
    """`post_norm(gdpa(n, k, v) + n) + q` for `n = pre_norm(q)`. It has no projections.

    The children are `pre_norm` and `post_norm`, and either may be None. `embed_dim` is their width:
    the number of heads of `q` times their size. `bias` is that of a LayerNorm. `dropout` applies
    only in training.
    """

    def __init__(
        self,
        embed_dim: int,
        *,
        activation: ActivationName | Literal["softmax"] | None = "gelu_tanh",
        scale: float | None = None,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        pre_norm: NormKind | None = "layer",
        post_norm: Literal["rms"] | None = "rms",
        inner_residual: bool = True,
        outer_residual: bool = True,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.activation, self.scale, self.causal, self.window = activation, scale, causal, window
        self.dropout = dropout
        self.inner_residual, self.outer_residual = inner_residual, outer_residual
        # Lets the function reject a wrong option now, rather than at the first call.
        token = torch.empty(1, 1, 1, 1, device="meta")
        norms = {"pre_norm": pre_norm, "post_norm": post_norm}
        OPERATIONS[flash_norm_attention](token, token, token, **self._options(), **norms)
        width = size("embed_dim", embed_dim)
        parts = Parts(bias, eps, elementwise_affine, False, device, dtype)
        self.pre_norm = None if pre_norm is None else parts.norm(pre_norm, width)
        self.post_norm = None if post_norm is None else parts.norm(post_norm, width)

    @classmethod
    def from_modules(
        cls,
        pre_norm: Norm | None,
        post_norm: nn.RMSNorm | None,
        *,
        activation: ActivationName | Literal["softmax"] | None = "gelu_tanh",
        scale: float | None = None,
        causal: bool = False,
        window: tuple[int, int] | None = None,
        inner_residual: bool = True,
        outer_residual: bool = True,
        dropout: float = 0.0,
    ) -> "FlashNormAttention":
        """Holds these norms, which must have one `eps`."""
        _require_fusable(pre_norm, post_norm, None)
        fused = cls(
            1,
            activation=activation,
            scale=scale,
            causal=causal,
            window=window,
            inner_residual=inner_residual,
            outer_residual=outer_residual,
            dropout=dropout,
            device="meta",
        )
        fused._adopt(pre_norm=pre_norm, post_norm=post_norm)
        return fused

    def forward(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        cu_seqlens_q: Tensor | None = None,
        cu_seqlens_k: Tensor | None = None,
        max_seqlen_k: int | None = None,
        mask: Tensor | ReducedMask | None = None,
    ) -> Tensor:
        """See `freenorm.flash_norm_attention`."""
        pre_norm, post_norm = self._child("pre_norm"), self._child("post_norm")
        dtype = getattr(q, "dtype", None)
        _require_fusable(pre_norm, post_norm, dtype)
        options = self._options() | {"dropout": self.dropout if self.training else 0.0}
        for name, norm in (("pre_norm", pre_norm), ("post_norm", post_norm)):
            options[name] = None if norm is None else _norms.kind_of(norm)
            if norm is not None:
                _norms.require_input(norm, "q", q, dimensions=2)
                options |= {f"{name}_weight": _gain(norm), "eps": _norms.eps_of(norm, dtype)}
        return flash_norm_attention(
            q,
            k,
            v,
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k=cu_seqlens_k,
            max_seqlen_k=max_seqlen_k,
            mask=mask,
            pre_norm_bias=parameter(pre_norm, "bias")
            if isinstance(pre_norm, nn.LayerNorm)
            else None,
            **options,
        )

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _OPTIONS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self._options().items())
