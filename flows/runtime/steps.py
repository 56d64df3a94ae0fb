"""Running a flow under Prefect when a server is configured, and as plain functions when none is.

Without a server Prefect would start a temporary one, which takes longer than most runs. Even importing Prefect takes
over a second, so a run that cannot have a server does not import it.
"""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextvars import copy_context
from functools import cache, partial, wraps
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import BaseModel

from index.parallel import MapFunction, name_of
from schemas.errors import FacedexError, UsageError

if TYPE_CHECKING:
    from index.search.searcher import Shards
    from index.tables.view import View


def flow[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Make each call of a function a Prefect flow run, if a server is configured and no flow is running yet."""

    @cache
    def as_flow() -> Callable[P, R]:
        import prefect

        return prefect.flow(name=function.__name__.replace("_", "-"))(function)

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if _in_flow_run() or not _server_url():
            return function(*args, **kwargs)
        require_server()
        return as_flow()(*args, **kwargs)

    return run


def step[**P, R](function: Callable[P, R], name: str | None = None) -> Callable[P, R]:
    """Make a function a Prefect task whenever it is called within a flow run."""

    @cache
    def as_task() -> Callable[[Callable[[], R]], R]:
        from prefect import task
        from prefect.cache_policies import NO_CACHE

        # Prefect would otherwise hash the arguments, and walk through each batch of photos looking for futures.
        return task(name=name or function.__name__, cache_policy=NO_CACHE, persist_result=False)(_call)

    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        call = partial(function, *args, **kwargs)
        return as_task()(call) if _in_flow_run() else call()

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


def report(key: str, summary: BaseModel) -> None:
    """Show a summary on the flow run's page. Lists are only counted: erasure cannot reach names in Prefect."""
    if _in_flow_run():
        from prefect.artifacts import create_table_artifact

        rows = [
            {"figure": name, "value": str(len(value) if isinstance(value, list) else value)} for name, value in summary
        ]
        create_table_artifact(rows, key=key)


def warn(message: str) -> None:
    """Put a warning in the flow run's log. It must name no photo or person: erasure cannot reach Prefect."""
    if _in_flow_run():
        from prefect import get_run_logger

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


def _in_flow_run() -> bool:
    if "prefect" not in sys.modules:
        return False
    from prefect.context import FlowRunContext

    return FlowRunContext.get() is not None


def _server_url() -> str | None:
    """Prefect is asked unless none of the places that it takes its settings from could name a server."""
    profiles = Path(os.environ.get("PREFECT_HOME") or "~/.prefect", "profiles.toml")
    files = (".env", "prefect.toml", "pyproject.toml", os.path.expanduser(profiles))
    has_variable = any(name.upper().startswith(("PREFECT_API", "PREFECT_PROFILE")) for name in os.environ)
    if "prefect" not in sys.modules and not has_variable and not any(map(os.path.exists, files)):
        return None
    from prefect.settings import get_current_settings

    return get_current_settings().api.url


def require_server() -> None:
    from prefect.client.orchestration import get_client

    if not (url := _server_url()):
        raise UsageError("Deployments need a Prefect server. Set PREFECT_API_URL, or use `facedex up`.")
    with get_client(sync_client=True) as client:
        if problem := client.api_healthcheck():
            raise FacedexError(
                f"Cannot reach the Prefect server at {url}: {problem}\n"
                "Start it, or unset PREFECT_API_URL to run without."
            )
