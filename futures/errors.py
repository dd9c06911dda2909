"""The errors of futures."""

from anabranch.devices import Error


class InvalidStateError(Error, RuntimeError):
    """A future was completed twice, or read while pending."""


class FutureCancelled(Error):
    """The future was cancelled. An ordinary exception, so it never cancels whoever reads it."""


class BrokenPromise(Error):
    """Whatever should have completed the future has gone."""


class Misuse(Error, TypeError, RuntimeError):
    """An object of the wrong kind. Also a RuntimeError, as `torch.futures` raises for these."""
