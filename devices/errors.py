"""The base of every Anabranch error, and the errors that devices raise."""


class Error(Exception):
    """Base class of the errors that Anabranch itself raises."""


class InputError(Error, ValueError, TypeError):
    """An input is missing, extra, or not of the kind that the graph expects."""


class DeviceError(Error, RuntimeError):
    """A device is unknown, unavailable or has failed."""


class WrongDevice(DeviceError, ValueError):
    """A name that is no device, or arrays of several devices in one operation."""


class RaceError(Error, RuntimeError):
    """The simulator saw two conflicting accesses that nothing orders."""
