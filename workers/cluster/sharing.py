"""Whether a job on the gallery's files is worth Ray. This module does not load it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from index.parallel import MapFunction
from schemas.privacy import cluster_address

_WORTH_A_LOCAL_RAY = 2_000_000  # faces; fewer are handled in the calling process, within about a gigabyte
_WORTH_A_CLUSTER = 200_000  # faces, for work that nobody has asked for


@contextmanager
def map_for(faces: int, here: MapFunction = map) -> Iterator[MapFunction]:
    """The map function for a command that works through so many faces: the cluster's if there is one."""
    with _chosen(bool(cluster_address()) or faces >= _WORTH_A_LOCAL_RAY, False, here) as run:
        yield run


@contextmanager
def map_beside(faces: int, in_gallery: int) -> Iterator[MapFunction]:
    """The same for the upkeep that a writer does as it goes, which must not wait for cores."""
    if cluster_address():
        on_ray = in_gallery >= _WORTH_A_CLUSTER
    else:
        on_ray = in_gallery >= _WORTH_A_LOCAL_RAY and faces >= _WORTH_A_CLUSTER
    with _chosen(on_ray, True, map) as run:
        yield run


def on_every_node(function: Callable[[], None]) -> None:
    """Call the function in this process, and on each node of the cluster if there is one."""
    function()
    if cluster_address():
        from workers.cluster import runtime

        with runtime.connected():
            runtime.on_nodes(function, runtime.nodes())


@contextmanager
def _chosen(on_ray: bool, beside: bool, here: MapFunction) -> Iterator[MapFunction]:
    if not on_ray:
        yield here
        return
    from workers.cluster.mapping import cluster_map

    with cluster_map(least_tasks=1, beside=beside) as run:
        yield run
