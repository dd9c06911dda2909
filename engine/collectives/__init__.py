"""Scattering, gathering and reducing arrays across devices."""

from anabranch.engine.collectives.copying import all_gather, broadcast, scatter
from anabranch.engine.collectives.halos import exchange_halos
from anabranch.engine.collectives.reducing import all_reduce

__all__ = ["all_gather", "all_reduce", "broadcast", "exchange_halos", "scatter"]
