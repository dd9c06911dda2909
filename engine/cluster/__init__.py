"""Programs on a Dask cluster. Dask does the transport, the membership and the retries."""

from anabranch.engine.cluster.cluster import Cluster

__all__ = ["Cluster"]
