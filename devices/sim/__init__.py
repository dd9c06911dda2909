"""A GPU stand-in that computes at once with NumPy and reports every missing event."""

from anabranch.devices.sim.backend import SimBackend

BACKEND = SimBackend()
