"""Fused kernels: their formulas, and what runs them."""
