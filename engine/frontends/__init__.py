"""The ways in: tracing NumPy code, and reading files."""
