"""Starting a private local Ray, or joining the cluster at RAY_ADDRESS."""

import logging
import os
import secrets
import signal
import textwrap
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import ray
from ray._private import worker as ray_worker
from ray._private.node import Node
from ray.exceptions import RayTaskError, WorkerCrashedError
from ray.job_config import JobConfig
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from schemas.errors import ClusterError, FacedexError
from schemas.privacy import cluster_address
from workers.cluster.child import KEEP_MEMORY

TASK_RETRIES = 6  # of a task whose worker dies
_LEFT_OUT = ("start_api_server", "start_monitor", "start_log_monitor")
# At Ray's default niceness of 15, a busy query worker on the same machine leaves the actors almost no time.
_NICENESS = {"RAY_worker_niceness": "3"}
_OBJECT_STORE_BYTES = 256 << 20  # only file names and small arrays pass through it

_TOKEN = secrets.token_hex(32)  # one for the life of the process, since Ray remembers the first that it reads
_connection = ExitStack()
_lock = threading.Lock()
_users = 0  # the number of open `connected()` blocks

logger = logging.getLogger(__name__)


class _InstalledCodeOnly(JobConfig):
    """Ray puts the driver's working folder first on the workers' import path, where a `schemas.py` would hide ours."""

    def _serialize(self) -> Any:
        self._py_driver_sys_path = []
        return super()._serialize()


@contextmanager
def connected(port: int | None = None) -> Iterator[None]:
    """Join Ray, or start it, on `port` if given. Overlapping callers share the connection, and the last closes it."""
    global _users
    with _lock:
        if not ray.is_initialized():
            _connection.enter_context(_started(port))
        _users += 1
    try:
        yield
    finally:
        with _lock:
            _users -= 1
            if not _users:
                _connection.close()


def address() -> str:
    """Where other processes can join the running cluster."""
    return str(ray.get_runtime_context().gcs_address)


@contextmanager
def _started(port: int | None) -> Iterator[None]:
    options: dict[str, Any] = {
        "logging_level": logging.ERROR,
        "log_to_driver": False,
        "job_config": _InstalledCodeOnly(),
    }
    with ExitStack() as stack:
        stack.callback(setattr, ray_worker, "print_to_stdstream", ray_worker.print_to_stdstream)
        ray_worker.print_to_stdstream = _warn
        stack.callback(ray.shutdown)
        on_terminate = signal.getsignal(signal.SIGTERM)
        if joined := cluster_address():
            try:
                ray.init(joined, **options)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                cause = str(error).strip().splitlines()[0]
                raise ClusterError(f"Cannot join Ray at {joined}: {cause}\nUnset RAY_ADDRESS to run locally.") from None
        else:
            variables = {**KEEP_MEMORY, **_NICENESS, "PYTHONSAFEPATH": "1", "RAY_GCS_SERVER_PORT": str(port or 0)}
            with private_head(), _for_children(variables):
                ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **options)
        if callable(on_terminate) and threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, on_terminate)  # Ray's own handler would print a crash report
        yield


@contextmanager
def private_head() -> Iterator[None]:
    """While this is open, a Ray head starts without its API server.

    That process asks the cloud metadata address where it is running, and no setting stops it. The autoscaler
    and the log forwarder are left out too: they have nothing to do here, and slow the start.
    """
    os.environ.setdefault("RAY_AUTH_TOKEN", _TOKEN)  # or Ray would write one under ~/.ray
    originals = {name: getattr(Node, name) for name in _LEFT_OUT}  # fails, before Ray starts, if Ray renames a method
    try:
        for name in originals:
            setattr(Node, name, _start_nothing)
        yield
    finally:
        for name, method in originals.items():
            setattr(Node, name, method)


def end_this_actor() -> None:
    """From any of its threads. If its process simply exited, Ray would report a crash to the user."""
    ray.kill(ray.get_runtime_context().current_actor)


def _warn(data: dict[str, Any], ignore_prefix: bool) -> None:
    """Ray would print its reports of lost nodes and workers, pages long, on standard output."""
    for message in data["lines"]:
        logger.warning("Ray: %s", textwrap.shorten(message, 200))


def _start_nothing(*args: object, **kwargs: object) -> None:
    pass


@contextmanager
def _for_children(variables: dict[str, str]) -> Iterator[None]:
    """Set the environment variables that are unset, for the child processes that start inside the block."""
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def nodes() -> dict[str, dict[str, float]]:
    """The resources of each live node that has cores, by its id."""
    alive = (node for node in ray.nodes() if node["Alive"])  # type: ignore[no-untyped-call]
    return {node["NodeID"]: node["Resources"] for node in alive if node["Resources"].get("CPU")}


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    """Schedule on this node, or on any other node if it is gone."""
    return NodeAffinitySchedulingStrategy(node, soft=True)


def on_nodes[Result](function: Callable[[], Result], nodes: Iterable[str]) -> list[Result]:
    """Call the function on each of these nodes, in a process that then ends."""
    remote: Any = ray.remote(num_cpus=0, max_retries=TASK_RETRIES, max_calls=1)(lambda: function())
    references = [remote.options(scheduling_strategy=on_node(node)).remote() for node in nodes]
    return [result_of(reference) for reference in references]


def free_cores() -> int:
    return int(ray.available_resources().get("CPU", 0))


def free_gpus() -> float:
    return float(ray.available_resources().get("GPU", 0))


def result_of(reference: Any, timeout: float | None = None) -> Any:
    """Wait for a remote call. Our own errors arrive as themselves, without Ray's traceback."""
    try:
        return ray.get(reference, timeout=timeout)
    except RayTaskError as error:
        if isinstance(error.cause, FacedexError):
            raise error.cause from None
        raise
    except WorkerCrashedError:
        raise ClusterError("A Ray worker died each time that it tried a task. Check the nodes' memory.") from None
