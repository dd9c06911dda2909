"""Closing at the end of `with` or `async with`, as engines and clusters do."""

from __future__ import annotations

from types import TracebackType
from typing import Self

from anabranch.devices.structure import Opaque
from anabranch.futures import Future
from anabranch.futures.lowlevel import wait_shielded


class Closable(Opaque):
    """Leaving the block by an exception cancels the work."""

    def close(self, cancel: bool = False) -> object:
        raise NotImplementedError

    def begin_closing(self, cancel: bool, will_wait: bool) -> Future[None]:
        """Start closing, or expedite it. Returns what the caller is to wait for."""
        raise NotImplementedError

    def is_own_work(self) -> bool:
        """Whether the caller, by waiting for the close, would wait for itself."""
        return False

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close(cancel=kind is not None)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(
        self, kind: type | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if kind is GeneratorExit:  # It may not await.
            self.begin_closing(True, will_wait=False)
        else:
            await self.close_async(cancel=kind is not None)

    async def close_async(self, cancel: bool) -> None:
        if self.is_own_work():
            self.begin_closing(cancel, will_wait=False)
            return
        try:
            if not cancel:
                await self.begin_closing(False, will_wait=True)
        except GeneratorExit:
            self.begin_closing(True, will_wait=False)
            raise
        except BaseException:
            await wait_shielded(self.begin_closing(True, will_wait=True))
            raise
        await wait_shielded(self.begin_closing(cancel, will_wait=True))
