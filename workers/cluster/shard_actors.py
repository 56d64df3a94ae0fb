"""A release's shards on Ray actors: scatter the queries, merge the answers.

A gallery has one actor on each node, which all its query workers and jobs share. Each of those has a session there
with its own snapshot, and sessions share the shards that they have in common.
"""

import hashlib
import threading
import time
import uuid
import weakref
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

import ray
from ray.exceptions import ActorUnschedulableError, GetTimeoutError, OutOfMemoryError, RayActorError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from index.objects.blobs import prune_cache
from index.search.filters import Filter
from index.search.ranking import Neighbours
from index.search.shard import verify
from index.search.shard_set import ShardSet, use_cores
from index.search.sizing import fits
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.errors import ClusterError
from schemas.log import Shard
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.readability import Readability
from workers.cluster import runtime
from workers.cluster.placement import homes

_SEARCH_SECONDS = 600
_OPEN_SECONDS = 4 * 3600  # to fetch and verify a node's shards
_RECOVERY_SECONDS = 120  # for which a search tries again after an actor is lost; Ray notices a lost node in less
_HEARTBEAT_SECONDS, _SILENT_SECONDS = 10, 60  # a session that is silent for so long is closed
_CALLS_AT_ONCE = 32
_TOO_LARGE = "The index needs {:.1f} GB of memory, which {}.\n{}; `facedex reindex --plan N` gives the sizing."


class _NoSessionError(ClusterError):
    """The actor is new, or has closed the session."""


_LOST = RayActorError, ActorUnschedulableError, OutOfMemoryError, _NoSessionError


@dataclass
class _Session:
    shards: ShardSet
    heard: float
    closed: bool = False


class _NodeShards:
    """The actor. It ends itself when it has had no session for a while."""

    def __init__(self, cores: int) -> None:
        self._cores, self._heard = cores, time.monotonic()
        self._sessions: dict[str, _Session] = {}
        self._opening = threading.Lock()
        threading.Thread(target=self._close_silent, daemon=True).start()

    def open(self, name: str, view: View, shards: list[Shard], verified: bool, device: Device) -> None:
        with self._opening:
            prune_cache(view.objects, view.snapshot.release.blobs)
            if verified:
                verify(view.objects, (blob for shard in shards for blob in shard.blobs))
            opened = ShardSet(view, shards, device, [session.shards for session in list(self._sessions.values())])
            self._heard = time.monotonic()
            self._sessions = {name: session for name, session in list(self._sessions.items()) if not session.closed}
            self._sessions[name] = _Session(opened, self._heard)

    def search(self, name: str, *arguments: Any) -> Neighbours:
        if not (session := self._sessions.get(name)):
            raise _NoSessionError("An actor no longer has this index open.")
        use_cores(self._cores)
        return session.shards.search(*arguments)

    def keep(self, name: str) -> None:
        if session := self._sessions.get(name):
            self._heard = session.heard = time.monotonic()

    def close(self, name: str) -> None:
        """The last session's shards stay until it falls silent, since a job often opens them again."""
        if len(self._sessions) > 1:
            self._sessions.pop(name, None)
        elif session := self._sessions.get(name):
            session.closed = True

    def _close_silent(self) -> None:
        while True:
            time.sleep(_HEARTBEAT_SECONDS)
            with self._opening:
                cutoff = time.monotonic() - _SILENT_SECONDS
                for name in [name for name, session in list(self._sessions.items()) if session.heard < cutoff]:
                    self._sessions.pop(name, None)
                if self._heard < cutoff:
                    runtime.end_this_actor()


_RemoteShards: Any = ray.remote(_NodeShards)


class _Sessions:
    """One user's sessions, on the nodes that its shards belong to."""

    def __init__(self, view: View, verified: bool, device: Device) -> None:
        # The tombstones go along, because an actor may start after the files that listed them are gone.
        self._view, self._verified, self._device = view.for_tasks(), verified, device
        self.open: tuple[str, list[Any]] = "", []  # the sessions' name, and their actors
        self._opening, self._closed = threading.Lock(), threading.Event()
        threading.Thread(target=self._beat, daemon=True).start()

    def call(self, *arguments: Any) -> list[Neighbours]:
        """Each node's answer to a search. After a loss, the shards are dealt out again over the nodes that are left."""
        deadline = None
        while True:
            name, actors = self.open
            try:
                if actors:
                    asked = [actor.search.remote(name, *arguments) for actor in actors]
                    return [runtime.result_of(answer, _SEARCH_SECONDS) for answer in asked]
            except GetTimeoutError:
                raise ClusterError(f"Part of the index gave no answer in {_SEARCH_SECONDS} s.") from None
            except _LOST:
                deadline = deadline or time.monotonic() + _RECOVERY_SECONDS
                if time.monotonic() > deadline:
                    raise ClusterError(
                        "Part of the index keeps losing its actor, so the search has no whole answer."
                    ) from None
            self.reopen(name)

    def reopen(self, failed: str = "") -> None:
        """Open new sessions, unless another thread has already replaced the `failed` ones."""
        with self._opening:
            deadline = time.monotonic() + _RECOVERY_SECONDS
            while self.open[0] == failed:
                name, nodes = uuid.uuid4().hex, runtime.nodes()
                groups = _by_node(self._view.snapshot.release.shards, list(nodes))
                actors = [self._actor(node, int(nodes[node]["CPU"])) for node in groups]
                opening = [
                    actor.open.remote(name, self._view, shards, self._verified, self._device)
                    for actor, shards in zip(actors, groups.values(), strict=True)
                ]
                try:
                    self._await(name, actors, opening)
                except _LOST:
                    actors = []
                if actors:
                    replaced, self.open = self.open, (name, actors)
                    _tell("close", *replaced)
                elif time.monotonic() > deadline:
                    raise ClusterError("No node can keep the index open. Check `ray status` and the nodes' memory.")
                else:
                    time.sleep(1)

    def close(self) -> None:
        if not self._closed.is_set():
            self._closed.set()
            _tell("close", *self.open)

    def _actor(self, node: str, cores: int) -> Any:
        """It reserves no cores, since an ingest may hold them all."""
        gallery = hashlib.sha256(self._view.objects.uri.encode()).hexdigest()[:16]
        return _RemoteShards.options(
            name=f"shards-{version('facedex')}-{gallery}-{node}",
            namespace="facedex",
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            max_concurrency=_CALLS_AT_ONCE,
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False),
        ).remote(cores)

    def _await(self, name: str, actors: list[Any], opening: list[Any]) -> None:
        """Wait for all to open, and keep the sessions of the quicker nodes alive meanwhile."""
        for _ in range(_OPEN_SECONDS // _HEARTBEAT_SECONDS):
            done, opening = ray.wait(opening, num_returns=len(opening), timeout=_HEARTBEAT_SECONDS)
            for reference in done:
                runtime.result_of(reference)
            if not opening:
                return
            _tell("keep", name, actors)
        raise ClusterError(f"A node did not open its part of the index in {_OPEN_SECONDS} s.")

    def _beat(self) -> None:
        while not self._closed.wait(_HEARTBEAT_SECONDS):
            _tell("keep", *self.open)


class ShardActors:
    """Answers from every shard or not at all. Safe to call from several threads. Its sessions end when it is freed."""

    def __init__(self, sessions: _Sessions) -> None:
        self._sessions = sessions
        weakref.finalize(self, sessions.close)

    def search(self, queries: Floats, k: int, only: Filter, died: Ints, readability: Readability) -> Neighbours:
        return Neighbours.merged(self._sessions.call(queries, k, only, died, readability), k)


@contextmanager
def shard_actors(view: View, node_memory: int | None, verified: bool, device: Device) -> Iterator[ShardActors]:
    """`node_memory` caps what each node is taken to have."""
    shards = view.snapshot.release.shards
    needed = sum(shard.memory for shard in shards) / 1e9
    if not cluster_address() and not ray.is_initialized():
        raise ClusterError(_TOO_LARGE.format(needed, "this machine lacks", "Set RAY_ADDRESS to search it on a cluster"))
    with runtime.connected():
        nodes = runtime.nodes()
        if not nodes or not all(
            fits(
                sum(shard.memory for shard in group),
                int(min(nodes[node]["memory"], node_memory or nodes[node]["memory"])),
            )
            for node, group in _by_node(shards, list(nodes)).items()
        ):
            raise ClusterError(
                _TOO_LARGE.format(needed, f"Ray's {len(nodes)} node(s) lack", "Add nodes, or use smaller shards")
            )
        sessions = _Sessions(view, verified, device)
        try:
            sessions.reopen()
            yield ShardActors(sessions)
        finally:
            sessions.close()


def _by_node(shards: Sequence[Shard], nodes: Sequence[str]) -> dict[str, list[Shard]]:
    groups = defaultdict(list)
    home_of = homes(1 + max(shard.slot for shard in shards), nodes)
    for shard in shards if nodes else ():
        groups[home_of[shard.slot]].append(shard)
    return groups


def _tell(method: str, name: str, actors: list[Any]) -> None:
    """Call the method without waiting. Once Ray is shut down, a call would start a new one."""
    for actor in actors if ray.is_initialized() else ():
        getattr(actor, method).remote(name)
