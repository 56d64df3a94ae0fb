"""Ray as the map function that `index` shares its work out with."""

import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import Any

import ray

from index import gpus
from index.parallel import MapFunction
from schemas.errors import ClusterError
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.settings import Settings
from workers.cluster import runtime
from workers.cluster.placement import dealt, gpu_shares
from workers.cluster.pool import ActorLostError, ActorPool

_GPU_TASK_SECONDS = 3600


@contextmanager
def cluster_map(least_tasks: float, networks: Settings | None = None) -> Iterator[MapFunction]:
    """Use the cluster if there is one. A local Ray is started only for `least_tasks` tasks or more.

    Tasks on Ray see no GPU, unless they run `networks`. Those go to actors that reserve shares of the GPUs, if the
    settings allow it and there are any.
    """
    # Counted once, because Ray reports the cores of our own finished tasks as busy for a while longer.
    free_cores = cache(runtime.free_cores)
    with ExitStack() as stack:
        gpu_pool = cache(lambda: networks and stack.enter_context(_gpu_pool(networks)))

        def run[Task, Result](function: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]:
            shared_out = len(tasks) >= (2 if ray.is_initialized() else least_tasks)
            if not tasks or not (shared_out or cluster_address()):
                return [function(task) for task in tasks]
            stack.enter_context(runtime.connected())
            if pool := gpu_pool():
                threads = ThreadPoolExecutor(pool.size)
                stack.callback(threads.shutdown, wait=False, cancel_futures=True)
                return list(threads.map(partial(_on_actor, pool, function), tasks))
            # Ray gives a task as many threads as it has cores. Asking for more than are free would wait out an ingest.
            smallest = int(min((node["CPU"] for node in runtime.nodes().values()), default=1))
            cores_per_task = max(1, min(smallest, free_cores() // len(tasks)))
            remote: Any = ray.remote(num_cpus=cores_per_task, max_retries=runtime.TASK_RETRIES)(_call)
            shared = ray.put(function)
            references = [remote.remote(shared, task) for task in tasks]
            return [runtime.result_of(reference) for reference in references]

        yield run


def on_every_node(function: Callable[[], None]) -> None:
    """Call the function in this process, and on each node of the cluster if there is one."""
    function()
    if cluster_address():
        with runtime.connected():
            runtime.on_nodes(function, runtime.nodes())


def _call[Task, Result](function: Callable[[Task], Result], task: Task) -> Result:
    with gpus.withheld():
        return function(task)


@contextmanager
def _gpu_pool(settings: Settings) -> Iterator[ActorPool | None]:
    """Actors and not tasks, because Ray ends a task's process after each use of a GPU, and its networks with it."""
    shares = gpu_shares(settings)
    if not shares or (settings.device is Device.AUTO and runtime.free_gpus() < 1):  # warm actors may hold them all
        yield None
        return
    places = dealt(shares, settings.actors or math.inf)
    with ActorPool(lambda: SimpleNamespace(call=operator.call), places) as pool:
        yield pool


def _on_actor[Task, Result](pool: ActorPool, function: Callable[[Task], Result], task: Task) -> Result:
    for _ in range(1 + runtime.TASK_RETRIES):
        with suppress(ActorLostError):
            result: Result = pool.call("call", function, task, timeout=_GPU_TASK_SECONDS)
            return result
    raise ClusterError("A GPU actor was lost each time that it tried a task. Check the nodes' memory.")
