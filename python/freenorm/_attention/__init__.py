"""Attention with softmax or an elementwise activation, alone or between two norms."""
