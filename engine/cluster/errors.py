"""What can go wrong on a cluster and not on one machine."""

from anabranch.devices import Error


class WorkerLost(Error, ConnectionError):
    """A worker has gone, with something that cannot be made again."""


class SchedulerLost(Error, ConnectionError):
    """The Dask client has been closed, or has lost its scheduler."""


class RemoteError(Error):
    """Carries a run's error through Dask, and stands in for one that cannot be rebuilt."""


def cannot_repeat() -> WorkerLost:
    return WorkerLost(
        "a worker was lost after it had begun a run with effects, which is never repeated: "
        "those effects may or may not have happened"
    )


def state_lost(address: str) -> WorkerLost:
    return WorkerLost(
        f"the worker {address} was lost, and this program's state with it: "
        "call its reset(), or compile the graph again, to start afresh"
    )
