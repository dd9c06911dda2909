"""Formulas as machine code for the host, through Numba."""
