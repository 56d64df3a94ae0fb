"""Starting a private local Ray, or joining the cluster at RAY_ADDRESS."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import ray
from ray.exceptions import RayTaskError

from schemas.errors import ClusterError, FacedexError

_LEFT_OUT = ("start_api_server", "start_monitor", "start_log_monitor")
# Or glibc returns each photo's buffers to the system, and the workers fault them in again for the next.
_KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}
_OBJECT_STORE_BYTES = 256 << 20  # only file names and small arrays pass through it


def cluster_address() -> str | None:
    address = os.environ.get("RAY_ADDRESS", "")
    return None if address in ("", "local") else address


@contextmanager
def connected() -> Iterator[None]:
    """Have Ray running. A connection that was there before is left as it is."""
    if ray.is_initialized():
        yield
        return
    quiet: dict[str, Any] = {"logging_level": logging.ERROR, "log_to_driver": False}
    with ExitStack() as stack:
        stack.callback(ray.shutdown)
        if address := cluster_address():
            try:
                ray.init(address, **quiet)
            except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
                cause = str(error).strip().splitlines()[0]
                raise ClusterError(
                    f"Cannot join Ray at {address}: {cause}\nUnset RAY_ADDRESS to run locally."
                ) from None
        else:
            with private_head(), _for_children(_KEEP_MEMORY):
                ray.init("local", include_dashboard=False, object_store_memory=_OBJECT_STORE_BYTES, **quiet)
        yield


@contextmanager
def private_head() -> Iterator[None]:
    """While this is open, a Ray head starts without its API server.

    That process asks the cloud metadata address where it is running, and no setting stops it. The autoscaler
    and the log forwarder are left out too: they have nothing to do here, and slow the start.
    """
    os.environ.setdefault("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray would write one under ~/.ray
    with mock.patch.multiple("ray._private.node.Node", **dict.fromkeys(_LEFT_OUT, mock.DEFAULT)):
        yield


@contextmanager
def _for_children(variables: dict[str, str]) -> Iterator[None]:
    added = {name: value for name, value in variables.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


def nodes() -> list[dict[str, float]]:
    """The resources of each live node that has cores."""
    return [node["Resources"] for node in ray.nodes() if node["Alive"] and node["Resources"].get("CPU")]  # type: ignore[no-untyped-call]


def cores() -> int:
    return int(sum(node["CPU"] for node in nodes()))


def result_of(reference: Any, timeout: float | None = None) -> Any:
    """Wait for a remote call. Our own errors arrive as themselves, without Ray's traceback."""
    try:
        return ray.get(reference, timeout=timeout)
    except RayTaskError as error:
        if isinstance(error.cause, FacedexError):
            raise error.cause from None
        raise
