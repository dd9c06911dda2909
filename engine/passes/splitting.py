"""Cutting a graph into stages."""


def split() -> None:
    raise NotImplementedError
