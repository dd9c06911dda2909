"""Worker threads, and their share of the cores beside BLAS."""
