"""Ray as the map function that `index` shares its work out with."""

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import ray
from threadpoolctl import threadpool_limits

from index import gpus
from index.parallel import name_of
from schemas.errors import ActorLostError, ClusterError
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.settings import Settings
from workers.cluster import runtime
from workers.cluster.placement import dealt, gpu_shares, homes
from workers.cluster.pool import ActorPool
from workers.progress import progress

if TYPE_CHECKING:
    from index.search.searcher import Shards
    from index.tables.view import View

_GPU_TASK_SECONDS = 3600
_MOST_QUEUED = 1024  # tasks. An autoscaler adds nodes for those that wait
_WORTH_ACTORS = 200_000  # faces; a smaller index is searched in the calling process


class ClusterMap:
    """A map function that also keeps shards open on the nodes. See `cluster_map`."""

    def __init__(self, stack: ExitStack, least_tasks: float, networks: Settings | None, beside: bool) -> None:
        self._stack, self._least_tasks, self._beside = stack, least_tasks, beside
        self._open_shards = ExitStack()
        self._connect = cache(self._connected)
        # Counted once, because Ray reports the cores of our own finished tasks as busy for a while longer.
        self._free_cores = cache(runtime.free_cores)
        self._gpu_pool = cache(lambda: networks and stack.enter_context(_gpu_pool(networks)))

    def __call__[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task], /) -> list[Result]:
        shared_out = len(tasks) >= min(self._least_tasks, 2 if ray.is_initialized() else math.inf)
        if not tasks or not (shared_out or cluster_address()):
            return [function(task) for task in tasks]
        self._connect()
        if pool := self._gpu_pool():
            threads = ThreadPoolExecutor(pool.size)
            self._stack.callback(threads.shutdown, wait=False, cancel_futures=True)
            return list(threads.map(partial(_on_actor, pool, function), tasks))
        return self._as_tasks(function, tasks)

    def shards_of(self, view: View) -> Shards | None:
        from workers.cluster.shard_actors import shard_actors  # loads FAISS

        if view.snapshot.release.faces < _WORTH_ACTORS:
            return None
        self._connect()
        self._open_shards.close()  # a job uses one searcher at a time, and may open thousands
        return self._open_shards.enter_context(shard_actors(view, None, False, Device.CPU))

    def _connected(self) -> None:
        self._stack.enter_context(runtime.connected())
        self._stack.push(self._open_shards)  # so that the shards are closed while Ray is still there

    def _as_tasks[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> list[Result]:
        resources = runtime.nodes()
        nodes = {node: int(its["CPU"]) for node, its in resources.items()}
        most_memory = int(min((its["memory"] for its in resources.values()), default=0))  # more would never be free
        reserves = not (self._beside and nodes)
        # Asking for more cores than are free would wait out an ingest.
        free = self._free_cores() if reserves else sum(nodes.values())
        cores = max(1, min(min(nodes.values(), default=1), free // len(tasks)))
        remote: Any = ray.remote(num_cpus=cores if reserves else 0, max_retries=runtime.TASK_RETRIES)(_call)
        slots = [_stated("slot", task) for task in tasks]
        home_of = homes(1 + max(slot or 0 for slot in slots), list(nodes))
        # Ray would put the tasks that reserve nothing all on one node, or on the head. So those take turns.
        turns = [node for turn in range(max(nodes.values(), default=0)) for node in nodes if turn < nodes[node]]
        shared, results, running = ray.put(function), dict[int, Result](), dict[Any, tuple[int, str | None]]()

        def finish_one() -> None:
            (reference,), _ = ray.wait(list(running))
            number, turn = running.pop(reference)
            results[number] = runtime.result_of(reference)
            turns.extend(filter(None, [turn]))
            advance(1)

        with progress(f"tasks ({name_of(function)})", len(tasks)) as advance:
            try:
                for number, (task, slot) in enumerate(zip(tasks, slots, strict=True)):
                    while len(running) >= _MOST_QUEUED or not (reserves or turns):
                        finish_one()
                    turn = None if reserves else turns.pop(0)
                    node = home_of[slot] if slot is not None and nodes else turn
                    strategy = runtime.on_node(node) if node else "SPREAD"
                    memory = min(most_memory, _stated("working_memory", task) or 0)
                    placed = remote.options(scheduling_strategy=strategy, memory=memory)
                    running[placed.remote(shared, task, cores)] = number, turn
                while running:
                    finish_one()
            finally:
                for reference in running:
                    ray.cancel(reference)
        return [results[number] for number in range(len(tasks))]


@contextmanager
def cluster_map(least_tasks: float, networks: Settings | None = None, beside: bool = False) -> Iterator[ClusterMap]:
    """Use the cluster if there is one. A local Ray is started only for `least_tasks` tasks or more.

    Tasks on Ray see no GPU, unless they run `networks`. Those go to actors that reserve shares of the GPUs, if the
    settings allow it and there are any. Tasks `beside` an ingest reserve no cores, since its actors may hold them all.
    """
    with ExitStack() as stack:
        yield ClusterMap(stack, least_tasks, networks, beside)


def _stated(name: str, task: object) -> int | None:
    return getattr(task[0] if type(task) is tuple and task else task, name, None)


def _call[Task, Result](function: Callable[[Task], Result], task: Task, cores: int) -> Result:
    with gpus.withheld(), threadpool_limits(cores):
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
