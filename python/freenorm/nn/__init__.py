"""Modules that hold ordinary linear layers and norms, and run them fused."""

from freenorm.nn._attention import FlashNormAttention
from freenorm.nn._linears import LinearNorm, LinearNormLinear, NormLinear
from freenorm.nn._mlp import NormMLP
from freenorm.nn._norms import LayerNorm, RMSNorm

__all__ = [
    "FlashNormAttention",
    "LayerNorm",
    "LinearNorm",
    "LinearNormLinear",
    "NormLinear",
    "NormMLP",
    "RMSNorm",
]
