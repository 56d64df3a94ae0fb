"""Ray as the map function that `index` shares its work out with."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import ray

from index.parallel import MapFunction, Result, Task
from schemas.privacy import cluster_address
from workers.cluster import runtime

_RETRIES = 6  # of a task whose worker dies


@contextmanager
def cluster_map(least_tasks: float) -> Iterator[MapFunction]:
    """Use the cluster if there is one. A local Ray is started only for `least_tasks` tasks or more."""
    # Counted once, because Ray reports the cores of our own finished tasks as busy for a while longer.
    free_cores = cache(runtime.free_cores)
    with ExitStack() as stack:

        def run(function: Callable[[Task], Result], tasks: Sequence[Task], /) -> Iterable[Result]:
            shared_out = len(tasks) >= (2 if ray.is_initialized() else least_tasks)
            if not tasks or not (shared_out or cluster_address()):
                return [function(task) for task in tasks]
            stack.enter_context(runtime.connected())
            # Ray gives a task as many threads as it has cores. Asking for more than are free would wait out an ingest.
            smallest = int(min((node["CPU"] for node in runtime.nodes().values()), default=1))
            cores_per_task = max(1, min(smallest, free_cores() // len(tasks)))
            remote: Any = ray.remote(num_cpus=cores_per_task, max_retries=_RETRIES)(_call)
            shared = ray.put(function)
            references = [remote.remote(shared, task) for task in tasks]
            return [runtime.result_of(reference) for reference in references]

        yield run


def on_every_node(function: Callable[[], None]) -> None:
    """Call the function in this process, and on each node of the cluster if there is one."""
    function()
    if cluster_address():
        with runtime.connected():
            remote: Any = ray.remote(num_cpus=0, max_retries=_RETRIES)(_call)
            placed = [remote.options(scheduling_strategy=runtime.on_node(node)) for node in runtime.nodes()]
            references = [each.remote(lambda _: function(), None) for each in placed]
            for reference in references:
                runtime.result_of(reference)


def _call(function: Callable[[Task], Result], task: Task) -> Result:
    return function(task)
