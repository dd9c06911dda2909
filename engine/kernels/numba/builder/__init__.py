"""The child process that compiles kernels."""
