"""Runs of small device kernels, replayed as CUDA graphs."""
