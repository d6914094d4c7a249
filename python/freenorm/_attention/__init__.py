"""Attention with softmax or an elementwise activation, alone or between two norms."""

from freenorm._attention.functions import flash_norm_attention, gdpa
from freenorm._attention.paths import plan_attention

__all__ = ["flash_norm_attention", "gdpa", "plan_attention"]
