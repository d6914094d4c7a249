"""Modules that hold ordinary linear layers and norms, and run them fused."""

from freenorm.nn import _children
from freenorm.nn._attention import FlashNormAttention
from freenorm.nn._linear import Linear
from freenorm.nn._linears import LinearNorm, LinearNormLinear, NormLinear
from freenorm.nn._mlp import MLP, MLPNorm, NormMLP, SandwichMLP
from freenorm.nn._norms import LayerNorm, RMSNorm

__all__ = [
    "MLP",
    "FlashNormAttention",
    "LayerNorm",
    "Linear",
    "LinearNorm",
    "LinearNormLinear",
    "MLPNorm",
    "NormLinear",
    "NormMLP",
    "RMSNorm",
    "SandwichMLP",
]

_children.PLAIN_TYPES += [globals()[name] for name in __all__]
