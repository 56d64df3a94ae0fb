"""Running a flow under Prefect when a server is configured, and as plain functions when none is.

Without a server Prefect would start a temporary one, which takes longer than most runs.
"""

from collections.abc import Callable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

from prefect import Flow, Task, task
from prefect.cache_policies import NO_CACHE
from prefect.context import FlowRunContext
from prefect.settings import get_current_settings
from pydantic import BaseModel

from schemas.errors import FacedexError

P = ParamSpec("P")
R = TypeVar("R")
Item = TypeVar("Item")


def step(function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """Make a function a Prefect task whenever it is called within a flow run."""
    # Prefect would otherwise hash the arguments, and walk through each batch of photos looking for futures.
    as_task: Task[[Callable[[], R]], R] = task(
        name=name or function.__name__, cache_policy=NO_CACHE, persist_result=False
    )(_call)

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        call = partial(function, *args, **kwargs)
        return as_task(call) if FlowRunContext.get() else call()

    return run


def start(flow: Flow[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    url = get_current_settings().api.url
    if not url:
        return flow.fn(*args, **kwargs)
    _require_server(url)
    return flow(*args, **kwargs)


def report(key: str, summary: BaseModel) -> None:
    """Show a summary on the flow run's page."""
    if FlowRunContext.get():
        from prefect.artifacts import create_table_artifact

        rows = [{"figure": name, "value": str(value)} for name, value in summary]
        create_table_artifact(rows, key=key)


def in_flight(function: Callable[[Item], R], take: Callable[[], Item], most: int) -> Iterator[R]:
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


def _call(work: Callable[[], R]) -> R:
    return work()


def _require_server(url: str) -> None:
    from prefect.client.orchestration import get_client

    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise FacedexError(
                f"Cannot reach the Prefect server at {url}: {problem}\n"
                "Start it, or unset PREFECT_API_URL to run without."
            )
