"""LayerNorm and RMSNorm that run inside the GEMM beside them."""

from freenorm import nn
from freenorm._attention.mask import ReducedMask
from freenorm._calls.heads import QKNorm
from freenorm._calls.rope import RoPE
from freenorm._compile import fuse_exported
from freenorm._compile.report import FusionReport, record_fusions
from freenorm._functional.attention import flash_norm_attention, gdpa, reduce_mask
from freenorm._functional.explain import explain
from freenorm._functional.fold import FoldedLinear, fold
from freenorm._functional.linear import linear
from freenorm._functional.linear_norm import linear_norm
from freenorm._functional.linear_norm_backward import linear_norm_backward
from freenorm._functional.linear_norm_linear import linear_norm_linear
from freenorm._functional.mlp import mlp
from freenorm._functional.mlp_norm import mlp_norm
from freenorm._functional.norm_linear import norm_linear
from freenorm._functional.norm_mlp import norm_mlp
from freenorm._functional.norms import layer_norm, rms_norm
from freenorm._functional.sandwich_mlp import sandwich_mlp
from freenorm._plan import Plan, portable

__version__ = "0.1.0"

__all__ = [
    "FoldedLinear",
    "FusionReport",
    "Plan",
    "QKNorm",
    "ReducedMask",
    "RoPE",
    "explain",
    "flash_norm_attention",
    "fold",
    "fuse_exported",
    "gdpa",
    "layer_norm",
    "linear",
    "linear_norm",
    "linear_norm_backward",
    "linear_norm_linear",
    "mlp",
    "mlp_norm",
    "nn",
    "norm_linear",
    "norm_mlp",
    "portable",
    "record_fusions",
    "reduce_mask",
    "rms_norm",
    "sandwich_mlp",
]
