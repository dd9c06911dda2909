"""A future's error, kept as it was when it was raised."""

import dis
import signal
import threading
import weakref
from typing import NoReturn

from anabranch.devices.fence import Fence
from anabranch.devices.threads import log
from anabranch.futures.errors import FutureCancelled

_RAISING = {dis.opmap[name] for name in ("RAISE_VARARGS", "RERAISE", "RETURN_GENERATOR")}


# Not by assignment, which a frozen dataclass refuses.
_set_context = vars(BaseException)["__context__"].__set__


class Failure:
    """All futures that an error passes through share one, so an unread error is logged once."""

    __slots__ = ("__weakref__", "_context", "_error", "_origin", "later_work", "readers")

    def __init__(self, error: BaseException) -> None:
        self._error = error
        self._origin = error.__traceback__
        self._context = error.__context__
        # What the code behind it went on to queue, after its future had ended.
        self.later_work: Fence | None = None
        self.readers: set[int] = set()

    def holds(self, error: BaseException) -> bool:
        return error is self._error

    def is_a_cancel(self) -> bool:
        return isinstance(self._error, FutureCancelled)

    def restore(self) -> BaseException:
        """The error, less the frames that earlier reads added by raising it."""
        _set_context(self._error, self._context)
        return self._error.with_traceback(self._origin)

    def read(self) -> BaseException:
        self.readers.add(threading.get_ident())
        return self.restore()

    def throw(self) -> NoReturn:
        try:
            raise self.read()
        finally:
            # Raising inside an `except` block has just chained the reader's own error to it.
            _set_context(self._error, self._context)
            del self  # The traceback keeps this frame, and the failure keeps the traceback.

    def silence(self) -> None:
        self.readers.add(0)

    def __del__(self) -> None:
        was_read = getattr(self, "readers", True)  # Ctrl-C may have cut the constructor short.
        if not was_read and not self.is_a_cancel():
            log.error("a future failed and nobody read its error", exc_info=self.restore())


def drop_internal_frames(error: BaseException) -> None:
    """If only our own code has read `error` from a future and raised it again, undo that.

    Those frames hold that future, and so the error itself, which only the collector could free.
    """
    link = error.__traceback__
    while link is not None and link.tb_frame.f_globals.get("__name__", "").startswith("anabranch."):
        if link.tb_frame.f_code is Failure.throw.__code__:
            error.with_traceback(link.tb_next)
            return
        link = link.tb_next


_faults: weakref.WeakValueDictionary[int, Failure] = weakref.WeakValueDictionary()


def failure_of_device(error: BaseException) -> Failure:
    """One for all the futures that a fault fails, so that reading any of them is enough."""
    failure = _faults.get(id(error))
    if failure is None:
        failure = _faults[id(error)] = Failure(error)
    return failure


def is_ctrl_c(error: BaseException) -> bool:
    """Whether a signal raised `error`, and so it is meant for the thread and not for a future."""
    if not isinstance(error, KeyboardInterrupt):
        return False
    if threading.current_thread() is not threading.main_thread():
        return False
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    code, handler = last.tb_frame.f_code, signal.getsignal(signal.SIGINT)
    return code.co_code[last.tb_lasti] not in _RAISING or code is getattr(handler, "__code__", None)
