"""The errors of graphs and of running them."""

from anabranch.devices import Error
from anabranch.devices.errors import InputError as InputError


class GraphError(Error, ValueError):
    """A graph is malformed, or a function cannot be turned into one."""


class ParseError(GraphError):
    """A text is no graph. `line` and `column` count from 1, and are None for the whole text."""

    def __init__(self, message: str, line: int | None = None, column: int | None = None) -> None:
        super().__init__(message)
        self.line = line
        self.column = column


class ArchiveError(Error, ValueError):
    """A file is no `torch.export` archive that can be run."""


class StateError(Error, RuntimeError):
    """A run that failed or was cancelled left the state half written. `reset()` clears this."""


class EngineClosed(Error, RuntimeError):
    """The engine was closed before or during the work."""


class Overloaded(Error, RuntimeError):
    """A limit on queued runs or blocked workers has been reached."""


class MemoryLimitError(GraphError, MemoryError):
    """A node does not fit in `memory_limit`, even with nothing running beside it."""
