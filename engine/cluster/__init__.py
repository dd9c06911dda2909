"""Programs on a Dask cluster."""


class Cluster:
    """Programs on a Dask cluster."""
