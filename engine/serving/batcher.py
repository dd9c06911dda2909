"""Requests joined into batches."""


class Batcher:
    """Requests joined into batches."""
