"""Values and errors in the form in which they travel.

They are serialised at the two ends only. So a value that cannot travel fails its own run and not
a whole batch of Dask's messages, and the scheduler needs none of the user's classes.
"""

from __future__ import annotations

import contextlib
import traceback
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
from distributed.protocol import (
    dask_deserialize,
    dask_serialize,
    deserialize,
    deserialize_bytes,
    serialize,
    serialize_bytes,
)
from distributed.protocol.compression import decompress
from distributed.protocol.serialize import Serialized, merge_and_deserialize
from tblib import Traceback  # type: ignore[import-untyped]

from anabranch.engine.cluster.errors import RemoteError

_CAUSES_SENT = 10
_LARGE_FRAME = 1 << 16


class Payload:
    """A serialised value. It borrows the value's arrays, unless it is told to `copy` them."""

    def __init__(self, value: Any, copy: bool = False) -> None:
        try:
            self._header, frames = serialize(value, ["pickle"], "raise", iterate_collection=False)
        except TypeError as error:  # Dask's own message holds the whole value, and not the cause.
            raise TypeError(str(error.__cause__)) from None
        self._frames = [_kept(memoryview(frame), copy) for frame in frames]

    def open(self) -> Any:
        """A value whose arrays are aligned, and that no other reader of the payload can see."""
        return deserialize(
            self._header, [np.frombuffer(f, np.uint8).copy().data for f in self._frames]
        )

    def __sizeof__(self) -> int:
        """Dask weighs a transfer by this."""
        return sum(map(len, self._frames))


def _take_apart(payload: Payload) -> tuple[dict[str, Any], list[Any]]:
    return payload._header, [memoryview(frame) for frame in payload._frames]


def _put_together(header: dict[str, Any], frames: list[Any]) -> Payload:
    payload = Payload.__new__(Payload)
    payload._header, payload._frames = header, [_kept(memoryview(f), False) for f in frames]
    return payload


# Otherwise a worker would copy each large frame into one stream before sending it.
dask_serialize.register(Payload, _take_apart)
dask_deserialize.register(Payload, _put_together)


def received(item: Any) -> Payload:
    """The payload in a message to the scheduler, which Dask leaves in the form that it came in."""
    if not isinstance(item, Serialized):  # From a worker in the same process.
        return cast(Payload, getattr(item, "data", item))
    frames = decompress(item.header, item.frames) if "compression" in item.header else item.frames
    return cast(Payload, merge_and_deserialize(item.header, frames))


def _kept(frame: memoryview, copy: bool) -> Any:
    """Dask sends an array without copying it, but at a price that only a large one repays."""
    if frame.nbytes < _LARGE_FRAME or not frame.c_contiguous:
        return frame.tobytes("A")
    array = np.frombuffer(frame, np.uint8)
    return array.copy() if copy else array


def wrap_error(error: BaseException) -> RemoteError:
    """`error` inside one that Dask passes on whole.

    Dask would shorten a long one, drop the type of one that it cannot serialise, and take
    `SystemExit` or `CancelledError` to be meant for the worker.
    """
    wrapper = RemoteError(_summary(error))
    chain = vars(wrapper)["chain"] = []
    link: BaseException | None = error
    while link is not None and len(chain) <= _CAUSES_SENT:
        frames = link.__traceback__ and Traceback(link.__traceback__).as_dict()
        chain.append((_constructor_call(link), _summary(link), frames, link.__cause__ is not None))
        link = link.__cause__ or (None if link.__suppress_context__ else link.__context__)
    return wrapper


def unwrap_error(wrapper: RemoteError) -> BaseException:
    earlier: BaseException | None = None
    for call, summary, frames, has_cause in reversed(vars(wrapper).get("chain", ())):
        try:
            error = call.open()()
        except Exception:  # Its class may be one that only the workers can import.
            error = RemoteError(summary)
        # Not by assignment, which a frozen dataclass refuses.
        vars(BaseException)["__cause__" if has_cause else "__context__"].__set__(error, earlier)
        earlier = error.with_traceback(frames and Traceback.from_dict(frames).as_traceback())
    return earlier or wrapper


def error_as_bytes(wrapper: RemoteError) -> bytes:
    """For one of Dask's events, which carry only plain data."""
    return bytes(serialize_bytes(wrapper, serializers=["pickle"], on_error="raise"))


def error_from_bytes(data: bytes) -> BaseException:
    return unwrap_error(deserialize_bytes(data))


def _summary(error: BaseException) -> str:
    return "".join(traceback.format_exception_only(error))[:4000].strip()


def _constructor_call(error: BaseException) -> Payload | None:
    """A payload of a function that makes `error` again."""
    attributes = {name: _portable(item) for name, item in vars(error).items()}
    with contextlib.suppress(Exception):
        if isinstance(error, BaseExceptionGroup):
            members = [*map(wrap_error, error.exceptions)]
            return Payload(partial(_group, type(error), error.message, members, attributes))
        make, args, *state = cast(Any, error.__reduce__())
        is_custom = state and state[0] is not vars(error)
        call = Payload(partial(_made, make, args, state[0] if is_custom else attributes))
        if str(call.open()()) == str(error):  # Many a constructor takes other arguments.
            return call
    with contextlib.suppress(Exception):
        return Payload(partial(_likeness, type(error), [*map(_portable, error.args)], attributes))
    return None


def _made(make: Callable[..., BaseException], args: Any, state: Any) -> BaseException:
    error = make(*args)
    error.__setstate__(state)
    return error


def _group(kind: Any, message: str, members: list[RemoteError], attributes: Any) -> BaseException:
    return _made(kind, (message, [*map(unwrap_error, members)]), attributes)


def _likeness(kind: type[BaseException], args: Any, attributes: Any) -> BaseException:
    error = kind.__new__(kind)
    BaseException.__init__(error, *args)
    vars(error).update(attributes)
    return error


def _portable(item: object) -> object:
    try:
        Payload(item).open()
    except Exception:
        return repr(item)
    return item
