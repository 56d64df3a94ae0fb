"""Running a flow under Prefect when a server is configured, and as plain functions when none is.

Without a server Prefect would start a temporary one, which takes longer than most runs.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import TYPE_CHECKING

from prefect import Flow, Task, get_run_logger, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from pydantic import BaseModel

from index.parallel import MapFunction, name_of
from schemas.errors import FacedexError, UsageError

if TYPE_CHECKING:
    from index.search.searcher import Shards
    from index.tables.view import View


def step[**P, R](function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """Make a function a Prefect task whenever it is called within a flow run."""
    # Prefect would otherwise hash the arguments, and walk through each batch of photos looking for futures.
    as_task: Task[[Callable[[], R]], R] = task(
        name=name or function.__name__, cache_policy=NO_CACHE, persist_result=False
    )(_call)

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        call = partial(function, *args, **kwargs)
        return as_task(call) if FlowRunContext.get() else call()

    return run


class _AsTasks:
    def __init__(self, run: MapFunction) -> None:
        self._run = run

    def __call__[Item, R](self, function: Callable[[Item], R], tasks: Sequence[Item], /) -> Iterable[R]:
        return step(lambda: list(self._run(function, tasks)), name_of(function))() if tasks else []

    def shards_of(self, view: View) -> Shards | None:
        from index.search.upkeep import HoldsShards

        return self._run.shards_of(view) if isinstance(self._run, HoldsShards) else None


def as_tasks(run: MapFunction) -> MapFunction:
    """Make each call of a map function a task, named for the function that it maps."""
    return _AsTasks(run)


def start[**P, R](flow: Flow[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    if not get_current_settings().api.url:
        return flow.fn(*args, **kwargs)
    require_server()
    return flow(*args, **kwargs)


def report(key: str, summary: BaseModel) -> None:
    """Show a summary on the flow run's page. Lists are only counted: erasure cannot reach names in Prefect."""
    if FlowRunContext.get():
        from prefect.artifacts import create_table_artifact

        rows = [
            {"figure": name, "value": str(len(value) if isinstance(value, list) else value)} for name, value in summary
        ]
        create_table_artifact(rows, key=key)


def warn(message: str) -> None:
    """Put a warning in the flow run's log. It must name no photo or person: erasure cannot reach Prefect."""
    if FlowRunContext.get():
        get_run_logger().warning(message)


def in_flight[Item, R](function: Callable[[Item], R], take: Callable[[], Item], most: int) -> Iterator[R]:
    """Keep up to `most` calls running on what `take` gives, until it gives nothing and none is left."""
    threads = ThreadPoolExecutor(most)
    running: set[Future[R]] = set()
    try:
        while True:
            while len(running) < most and (item := take()):
                running.add(threads.submit(copy_context().run, function, item))
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (future.result() for future in done)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)  # calls still running end when their actors are stopped


def _call[R](work: Callable[[], R]) -> R:
    return work()


def require_server() -> None:
    from prefect.client.orchestration import get_client

    if not (url := get_current_settings().api.url):
        raise UsageError("Deployments need a Prefect server. Set PREFECT_API_URL, or use `facedex up`.")
    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise FacedexError(
                f"Cannot reach the Prefect server at {url}: {problem}\n"
                "Start it, or unset PREFECT_API_URL to run without."
            )
