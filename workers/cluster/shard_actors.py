"""A release's shards spread over Ray actors: scatter the queries, merge the answers."""

import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import ray

from index.objects.blobs import prune_cache
from index.search.filters import Filter
from index.search.ranking import Neighbours
from index.search.shard import verify
from index.search.shard_set import ShardSet
from index.search.sizing import fits
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.errors import ClusterError
from schemas.log import Shard
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.readability import Readability
from workers.cluster import runtime
from workers.cluster.pool import Actor, ActorLostError

_SEARCH_SECONDS = 600
_ATTEMPTS = 3
_TOO_LARGE = "The index needs {:.1f} GB of memory, which {}.\n{}; `facedex reindex --plan N` gives the sizing."


class ShardActors:
    """Answers from every shard or not at all. Safe to call from several threads."""

    def __init__(self, actors: Sequence[Actor], threads: ThreadPoolExecutor) -> None:
        self._actors = [(actor, threading.Lock()) for actor in actors]
        self._threads = threads

    def search(self, queries: Floats, k: int, only: Filter, died: Ints, readability: Readability) -> Neighbours:
        arguments = queries, k, only, died, readability

        def ask(actor: Actor, turn: threading.Lock) -> Neighbours:
            with turn:
                for _ in range(_ATTEMPTS):
                    try:
                        found: Neighbours = actor.call("search", *arguments, timeout=_SEARCH_SECONDS)
                        return found
                    except ActorLostError:
                        continue  # its replacement loads the same shards
            raise ClusterError("Part of the index keeps losing its actor, so the search has no whole answer.")

        asked = [self._threads.submit(ask, *pair) for pair in self._actors]
        return Neighbours.merged([answer.result() for answer in asked], k)


@contextmanager
def shard_actors(view: View, node_memory: int | None, verified: bool, device: Device) -> Iterator[ShardActors]:
    """`node_memory` caps what each node is taken to have."""
    shards = view.snapshot.release.shards
    needed = sum(shard.memory for shard in shards) / 1e9
    if not cluster_address() and not ray.is_initialized():
        raise ClusterError(_TOO_LARGE.format(needed, "this machine lacks", "Set RAY_ADDRESS to search it on a cluster"))
    with runtime.connected(), ExitStack() as stack:
        nodes = runtime.nodes()
        groups = _grouped(shards, max(1, len(nodes)))
        memory = int(min((min(node["memory"], node_memory or node["memory"]) for node in nodes.values()), default=0))
        if not all(fits(sum(shard.memory for shard in group), memory) for group in groups):
            raise ClusterError(
                _TOO_LARGE.format(needed, f"Ray's {len(nodes)} node(s) lack", "Add nodes, or use smaller shards")
            )
        actors = []
        for group, node in zip(groups, nodes, strict=False):  # so none lands on the head or on a driver's own node
            # No cores are reserved, so that a lost node's shards can move in beside others.
            place = {
                "num_cpus": 0,
                "memory": sum(shard.memory for shard in group),
                "scheduling_strategy": runtime.on_node(node),
            }
            actors.append(Actor(partial(_load, view, view.dead, group, verified, device), place))
            stack.callback(actors[-1].stop)
        for actor in actors:
            actor.wait_until_started()
        yield ShardActors(actors, stack.enter_context(ThreadPoolExecutor(4 * len(actors))))


def _grouped(shards: Sequence[Shard], count: int) -> list[list[Shard]]:
    """Split the shards into at most `count` groups that need about the same memory."""
    groups: list[list[Shard]] = [[] for _ in range(min(count, len(shards)))]
    for shard in sorted(shards, key=lambda shard: -shard.memory):
        lightest = min(groups, key=lambda group: sum(member.memory for member in group))
        lightest.append(shard)
    return groups


def _load(view: View, dead: Ints, shards: list[Shard], verified: bool, device: Device) -> ShardSet:
    # The dead rows are passed in because a replacement actor may start after the files that listed them are gone.
    view = View(view.objects, view.snapshot, dead)
    prune_cache(view.objects, view.snapshot.release.blobs)
    if verified:
        verify(view.objects, (blob for shard in shards for blob in shard.blobs))
    return ShardSet(view, shards, device)  # there is one actor a node, which takes what room its GPUs have left
