"""The contract that every back end fulfils."""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, ClassVar, Self, TypeAlias

from anabranch.devices.device import Device
from anabranch.devices.errors import DeviceError
from anabranch.devices.registry import own_streams

Array: TypeAlias = Any
OnFired: TypeAlias = Callable[[BaseException | None], object]


class Event(ABC):
    """A point in a stream's work. `Stream.record()` makes one."""

    __slots__ = ("_loan", "_order", "fired", "inherited", "source")

    def __init__(self, source: Any, order: int) -> None:
        self.source = source
        # Of two events with one source, that with the greater order implies the other.
        self._order = order
        self.inherited = False
        self._loan = source.loans if isinstance(source, BackendStream) else 0
        self.fired = False  # As far as has been seen. After a fault there is no asking.

    def query(self) -> bool:
        """Whether the work before the event has finished. Raises if the device has failed."""
        fired = self.poll()
        if fired:
            self.acknowledge()
        return fired

    def synchronize(self, timeout: float | None = None) -> None:
        """Sleep until the work before the event has finished. Ctrl-C interrupts the wait."""
        self._sleep(timeout)
        self.acknowledge()

    def _sleep(self, timeout: float | None = None) -> None:
        if self.poll():
            return
        fired = threading.Lock()
        fired.acquire()
        outcome: list[BaseException | None] = []

        def wake(error: BaseException | None) -> None:
            outcome.append(error)
            fired.release()

        self.notify(wake)
        if not fired.acquire(timeout=-1 if timeout is None else max(timeout, 0)):
            raise TimeoutError(f"the stream did not reach the event within {timeout} s")
        if outcome[0] is not None:
            raise outcome[0]

    @abstractmethod
    def poll(self) -> bool:
        """`query`, except that the simulator does not count it as a wait by this thread."""

    @abstractmethod
    def notify(self, callback: OnFired) -> None:
        """Call back once fired, with the device's error if any. The callback must not block."""

    def has_passed(self) -> bool:
        """`poll`, except that on a failed device it has not."""
        try:
            return self.poll()
        except Exception:
            return False

    def acknowledge(self) -> None:  # noqa: B027
        """Note that this thread has seen the event fire. Only the simulator keeps track."""

    def _as_hand_off(self) -> Event | None:
        """Once fired: what tells another thread so, where the back end keeps track."""
        return None

    def _combine(self, other: Event) -> Event:
        """For hand-offs: one that tells all that this and `other` do."""
        raise NotImplementedError


class BackendStream(ABC):
    """A back end's own stream. It outlives its `Stream` for as long as it has work queued."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.is_users = False  # Made by `Stream(device)`.
        self.loans = 0  # How often the pool has lent it.
        self.handle: Callable[[], Any] = lambda: None  # A weak reference to its Stream.

    @abstractmethod
    def record(self) -> Event: ...

    def record_or_finish(self) -> Event:
        """`record`, for where no caller could take an error. Only a device's fault raises."""
        return self.record()

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Order later work after `event`, without blocking the host."""

    @abstractmethod
    def busy(self) -> bool:
        """Whether queued work has yet to finish."""

    def unfinished_work(self) -> Event | None:
        """An event after the work queued so far, or None if that has certainly finished."""
        return self.record() if self.busy() else None

    def is_abandoned(self) -> bool:
        """Whether the user has dropped the stream and its work has finished, for good."""
        return self.is_users and self.handle() is None and not self.busy()

    def backlog(self) -> Event | None:
        """`unfinished_work` for our own threads: it is safe at any time, and never raises."""
        return self.unfinished_work()

    @abstractmethod
    def enter(self) -> Any:
        """Become this thread's current stream. Returns what `leave` needs to undo that."""

    @abstractmethod
    def leave(self, token: Any) -> None: ...

    def submit(self, job: Callable[[], object]) -> None:
        """Run `job` in stream order. An accelerator's jobs only queue kernels, so run it now."""
        job()

    def synchronize(self, timeout: float | None) -> None:
        self.record().synchronize(timeout)

    @property
    def native(self) -> Any:
        """The array library's own stream object, if it has one."""
        return None


class ArrayGroup:
    """Arrays that a value holds, or that code can read."""

    __slots__ = ()
    devices: tuple[Device, ...]

    def alive(self) -> list[Array]:
        """Those that are arrays of a back end."""
        return []

    def identities(self) -> Iterable[Hashable]:
        """They change whenever its arrays do."""
        return ()

    def for_reader(self) -> ArrayGroup:
        """What a reader keeps until its kernels have finished."""
        return self

    def borrow(self) -> None:
        """For a reader whose streams are current, if keeping the group does not keep them."""

    def lend(self, to_any_user_stream: bool) -> None:
        """Keep them from reuse under this thread's current streams."""

    def note_hold(self, event: Event) -> None:
        """Hear that it is kept until `event`, on a stream that is not the pool's."""

    def library_streams(self) -> Iterable[BackendStream]:
        """For another library's arrays: the streams on which this thread would use them."""
        return ()

    def library_work(self) -> Sequence[Event]:
        """For another library's arrays: what this thread has queued there."""
        return ()


class Stamp(ABC):
    """A time that an accelerator takes when a stream gets to it. It orders nothing."""

    __slots__ = ()
    is_simulated: ClassVar[bool]

    @abstractmethod
    def seconds_since(self, other: Self) -> float | None:
        """The time from `other`, of the same device, or None unless both have been taken.

        It neither blocks nor raises, and the simulator does not count it as a wait.
        """


class Backend(ABC):
    """One kind of device. Transfers are queued on the current stream and never wait."""

    array_type: type[Any]
    library_name = "its array library"  # For errors.
    # A real pool caches memory per stream, so reusing a stream is cheaper than spreading out.
    prefers_warm_streams = True
    is_accelerator = True
    has_foreign_arrays = False  # Whether `foreign_among` can find any.

    def __init__(self) -> None:
        self.devices_in_use: dict[Device, None] = {}
        if self.is_accelerator:  # Its module is being imported, so its arrays can now exist.
            own_streams[:] = [None]

    @abstractmethod
    def count(self) -> int: ...

    def require(self, device: Device) -> None:
        """Raise `DeviceError`, saying what to do, unless `device` can be used."""
        if device.index >= self.count():
            raise DeviceError(f"there is no {device}: its back end has {self.count()} device(s)")

    def describe(self, device: Device) -> str:
        return "An accelerator"

    @abstractmethod
    def namespace(self, device: Device) -> Any: ...

    @abstractmethod
    def new_stream(self, device: Device) -> BackendStream: ...

    def new_pool_stream(self, device: Device, urgency: int) -> BackendStream:
        """One whose kernels start ahead of those of a lower `urgency`, where that can be."""
        return self.new_stream(device)

    @abstractmethod
    def current_backend_stream(self, device: Device) -> BackendStream: ...

    @abstractmethod
    def default_stream(self, device: Device) -> BackendStream: ...

    def current_work(self) -> Sequence[Event]:
        """Events after the unfinished work of this thread's current streams. It never raises."""
        streams = map(self.current_backend_stream, list(self.devices_in_use))
        return [event for stream in streams if (event := stream.backlog())]

    def selected_device(self, entered: Device) -> Device:
        """The current device, given that of the innermost `with stream:`."""
        return entered

    @abstractmethod
    def device_of(self, array: Array) -> Device: ...

    @abstractmethod
    def memory_of(self, array: Array) -> object:
        """The allocation, shared by all views, whose release frees the array's memory."""

    @abstractmethod
    def address_of(self, array: Array) -> int:
        """Where its first element lies in its device's memory."""

    @abstractmethod
    def upload(self, host: Array, device: Device, blocking: bool) -> tuple[Array, object]:
        """Return the device's copy, and the staging memory that the copy is still reading."""

    @abstractmethod
    def download(self, array: Array, blocking: bool) -> Array:
        """Return a host array. Unless `blocking`, it is filled only when the stream gets there."""

    @abstractmethod
    def copy_across(self, array: Array, device: Device) -> Array:
        """Copy a C-contiguous array of this back end to another of its devices."""

    def foreign_among(self, objects: Iterable[object]) -> ArrayGroup | None:
        """Those that are other libraries' arrays on its devices."""
        return None

    def array_over(self, foreign: object) -> Array:
        """An array over the memory of one of those, ready on the current stream."""
        raise NotImplementedError

    def library_streams(self, device: Device) -> Iterable[BackendStream]:
        """Other libraries' streams there that count among this thread's current ones."""
        return ()

    def any_of_each(self, flags: Sequence[Array]) -> Array:
        """A new vector that says, for each of these small arrays, whether any element is true."""
        xp = self.namespace(self.device_of(flags[0]))
        return xp.stack([array.any() for array in flags])

    def released(self, held: Iterable[object], event: Event) -> None:  # noqa: B027
        """Hear that `event` has fired, and so these arrays or allocations are being let go."""

    def hand_off(self) -> Event | None:
        """A fired event that tells another thread what this one has waited for."""
        return None

    def new_capture(self, home: BackendStream) -> Any:
        """A `Capture` to be launched on `home`. Without one, kernels are launched one by one."""
        raise DeviceError(f"work on {home.device} cannot be captured")

    def stamp(self, stream: BackendStream) -> Stamp | None:
        """Queue a timestamp. None if the device has none or refuses: its work reports a fault."""
        return None

    def special_function(self, name: str) -> Callable[..., Array] | None:
        """A native kernel for a function of `scipy.special`, if there is one."""
        return None
