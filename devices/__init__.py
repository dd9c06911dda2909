"""Devices, streams, events and transfers. This layer knows nothing of futures."""

from anabranch.devices.backend import Event
from anabranch.devices.device import CPU, Device, DeviceLike, available_devices, device_of
from anabranch.devices.errors import DeviceError, Error, RaceError
from anabranch.devices.stream import Stream, current_device, current_stream
from anabranch.devices.transfer import record_stream, to_device, to_host

__all__ = [
    "CPU",
    "Device",
    "DeviceError",
    "DeviceLike",
    "Error",
    "Event",
    "RaceError",
    "Stream",
    "available_devices",
    "current_device",
    "current_stream",
    "device_of",
    "record_stream",
    "to_device",
    "to_host",
]
