"""The simulator refuses those of NumPy's names and arguments that CuPy lacks."""

from collections.abc import Iterable

from anabranch.devices.cupy_surface import cupy_surface

SURFACE = cupy_surface()


def require_name(namespace: str, name: str) -> None:
    if name not in SURFACE[namespace]:
        raise AttributeError(f"CuPy has no {namespace}.{name}, so the simulator has none either")


def require_keywords(namespace: str, name: str, keywords: Iterable[str]) -> None:
    for keyword in keywords:
        if keyword in SURFACE[namespace][name]:
            raise TypeError(
                f"{namespace}.{name} takes no argument {keyword!r} in CuPy, "
                "so it takes none in the simulator"
            )
