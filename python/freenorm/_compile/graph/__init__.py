"""Reads and edits an FX graph. Nothing here knows what is fused."""
