"""Makes the children of a fused module."""

from typing import Any

import torch
from torch import nn

from freenorm._calls import checks
from freenorm.nn._children import Device
from freenorm.nn._norms import LayerNorm, Norm, RMSNorm


class Parts:
    """Holds the arguments that the fused modules' constructors have in common."""

    def __init__(
        self,
        bias: bool,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        self._bias = checks.flag("bias", bias)
        self._factory: dict[str, Any] = {"device": device, "dtype": dtype}
        self._norm: dict[str, Any] = {
            "eps": checks.eps(eps),
            "elementwise_affine": checks.flag("elementwise_affine", elementwise_affine),
            "zero_centered": zero_centered,
        }

    def linear(self, in_features: int, out_features: int) -> nn.Linear:
        return nn.Linear(in_features, out_features, self._bias, **self._factory)

    def norm(self, kind: str, width: int) -> Norm:
        if checks.subtracts_mean(kind):
            return LayerNorm(width, bias=self._bias, **self._norm, **self._factory)
        return RMSNorm(width, **self._norm, **self._factory)
