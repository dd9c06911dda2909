"""Formulas as machine code: through Numba on the host, and as CUDA C on a GPU."""
