"""LayerNorm and RMSNorm that run inside the GEMM beside them."""

from freenorm._explain import explain
from freenorm._linear_norm import linear_norm
from freenorm._norms import layer_norm, rms_norm
from freenorm._plan import Plan

__version__ = "0.1.0"

__all__ = ["Plan", "explain", "layer_norm", "linear_norm", "rms_norm"]
