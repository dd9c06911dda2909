"""Operators that would take CuPy many launches, as CUDA kernels and calls of cuBLAS."""
