"""Fused layers that speed up a model's forward and backward pass."""
