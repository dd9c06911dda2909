"""`ab.jit`: a function's own code, with fast paths in front of its runs of array operations."""
