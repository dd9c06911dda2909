"""The public face of a Dask cluster."""

from __future__ import annotations

import secrets
import sys
from collections.abc import Iterable, Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from anabranch.devices import CPU, Device, DeviceLike
from anabranch.engine.compiler.support import require_runnable
from anabranch.engine.engine import check_options
from anabranch.engine.errors import GraphError
from anabranch.engine.ir import Graph
from anabranch.engine.ir.bulk import collector_paused
from anabranch.engine.ordering.limiter import Limiter
from anabranch.engine.ordering.reentry import Interrupted, interrupted
from anabranch.engine.programs.interface import Interface
from anabranch.engine.runtime.closing import Closable
from anabranch.futures import Future
from anabranch.futures.lowlevel import block

if TYPE_CHECKING:
    from anabranch.engine.cluster.program import ClusterProgram


class Cluster(Closable):
    """Runs programs on the workers of a `dask.distributed.Client`, sync or async.

    Use it in `with` or `async with`, or call `close`. Leaving the block by an exception cancels
    the work. The client stays yours to close.
    """

    def __init__(self, client: Any) -> None:
        if find_spec("distributed") is None:
            raise ImportError("Cluster needs Dask: pip install 'anabranch[cluster]'")
        from anabranch.engine.cluster import exits
        from anabranch.engine.cluster.connection import Connection

        self._connection = Connection(client)
        exits.watch(self._connection)

    def compile(
        self,
        graph: Graph,
        *,
        workers: str | int | Iterable[str | int] | None = None,
        resources: Mapping[str, float] | None = None,
        device: DeviceLike = "cpu",
        placement: Mapping[DeviceLike, DeviceLike] | None = None,
        output_device: DeviceLike | None = None,
        optimize: bool = True,
        seed: int | None = None,
        max_in_flight: int | None = None,
        max_queued: int | None = None,
        memory_limit: int | None = None,
        jit: bool = True,
        capture: bool = False,
    ) -> ClusterProgram:
        """Send `graph` to the workers, each of which compiles it once, as `Engine.compile` does.

        This waits for the present workers and raises their errors. On an async client's own loop
        it cannot wait, and such an error fails the runs.

        Args:
            workers: The names, addresses or hosts of the only workers that may run it.
            resources: What each run takes of a worker's Dask resources, as in `{"GPU": 1}`.
            device: As each worker names it. So are the devices of `placement`.
            output_device: Only the host, since outputs leave their worker.
            seed: A run's draws follow from this and its place in the order of submission.
            max_in_flight: For all the workers together. `max_queued` needs it.
            memory_limit: For each worker.
        """
        from anabranch.engine.cluster import package
        from anabranch.engine.cluster.program import ClusterProgram

        connection = self._connection
        connection.require_open()
        check_options(seed, max_in_flight, max_queued, memory_limit)
        if max_queued is not None and max_in_flight is None:
            raise ValueError("on a cluster max_queued needs max_in_flight: workers come and go")
        if output_device is not None and Device(output_device) is not CPU:
            raise ValueError(
                f"on a cluster outputs come as host arrays, so they cannot be on {output_device}"
            )
        restrictions = _names(workers), _amounts(resources)
        options = {
            "device": Device(device),
            "placement": {Device(old): Device(new) for old, new in (placement or {}).items()},
            "output_device": CPU,
            "optimize": optimize,
            # With a seed, a result that is lost and made again is the same as before.
            "seed": secrets.randbits(128) if seed is None else seed,
            "memory_limit": memory_limit,
            "jit": jit,
            "capture": capture,
        }
        with collector_paused():
            require_runnable(graph)
            described = Interface.of_graph(graph)
            described = replace(
                described,
                runs_at_once=max_in_flight,
                scheduler=connection.scheduler,
                is_remote=True,
            )
            if described.written_inputs:
                raise GraphError(
                    f"the graph writes its input {described.written_inputs[0]!r}, and a worker "
                    "would change only its own copy: write to a copy, and return that"
                )
            payload, has_effects = package.pack(graph, options), package.has_effects(graph)
        limiter = None if max_in_flight is None else Limiter(max_in_flight, max_queued)
        program = ClusterProgram(
            connection, described, payload, has_effects, limiter, *restrictions
        )
        if not connection.is_on_loop():
            block(program._ready, None, None)
            program._ready.value()
        return program

    def close(self, cancel: bool = False) -> Future[None]:
        """Refuse new work, finish the rest, and free what the workers hold for this cluster.

        With `cancel`, all is cancelled at once. It blocks, except on an async client's own loop:
        there, await the future that it returns.
        """
        connection = self._connection
        try:
            closed = connection.close(cancel)
            is_in_the_way = (
                connection.is_on_loop() or connection.is_own_work() or sys.is_finalizing()
            )
            if not (is_in_the_way or interrupted() is Interrupted.OUR_CODE):  # It would hang.
                block(closed, None, None)
        except KeyboardInterrupt:
            connection.close(cancel=True)
            raise
        return closed

    def begin_closing(self, cancel: bool, will_wait: bool) -> Future[None]:
        return self._connection.close(cancel)


def _names(workers: str | int | Iterable[str | int] | None) -> list[str | int]:
    if workers is None:
        return []
    names = [workers] if isinstance(workers, str | int) else list(workers)
    if not names or not all(isinstance(name, str | int) for name in names):
        raise ValueError(f"workers must be None, or names or addresses of workers, got {names!r}")
    return names


def _amounts(resources: Mapping[str, float] | None) -> dict[str, float]:
    try:
        return {str(name): float(amount) for name, amount in (resources or {}).items()}
    except (AttributeError, TypeError, ValueError):
        raise ValueError(
            f"resources must map names to amounts, as in {{'GPU': 1}}, got {resources!r}"
        ) from None
