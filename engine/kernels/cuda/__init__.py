"""Formulas as CUDA C."""
