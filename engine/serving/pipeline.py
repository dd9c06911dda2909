"""Stages that overlap."""


class Pipeline:
    """Stages that overlap."""
