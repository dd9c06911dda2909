"""What the fused kernels of one program share."""

_MAX_COPIED_BYTES = 1 << 30


class Resources:
    def __init__(self, use_numba: bool) -> None:
        self.use_numba = use_numba
        self._copies: list[int] = []

    def may_copy(self, size: int) -> bool:
        """Weights that are laid out anew take memory beside the originals."""
        if sum(self._copies) + size > _MAX_COPIED_BYTES:
            return False
        self._copies.append(size)
        return True
