"""How many actors run the networks, and what each takes of the cluster."""

import itertools
import logging
import math
import time
from collections.abc import Sequence
from functools import cache

import psutil
import ray

from index import gpus
from index.tables.keys import key_of
from schemas.errors import ClusterError
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.settings import Settings
from workers.cluster import runtime
from workers.cluster.pool import Place

# Fewer photos are finished before another actor could start: on a core, on a GPU, and on a node that is yet to come.
_PHOTOS_AN_ACTOR, _PHOTOS_A_GPU_ACTOR, _PHOTOS_WORTH_WAITING = 8, 256, 20_000
_ACTOR_BYTES = 1 << 30
_GPU_ACTOR_BYTES = 2 << 30  # torch with its CUDA libraries, and larger groups of photos
_ACTORS_A_GPU = 16  # decoding takes this many cores to keep up with a large GPU
_GPU_BYTES_AN_ACTOR = 3 << 30

logger = logging.getLogger(__name__)


def places_for(settings: Settings, photos: float, model: str) -> list[Place]:
    """Ray's options for each actor of an ingest of this many photos."""
    shares, most = gpu_shares(settings), settings.actors or math.inf
    by_node = shares or {node: [{}] * int(resources["CPU"]) for node, resources in runtime.nodes().items()}
    if settings.warm_actors:
        return _warm(by_node, most, f"{model}-{'cuda' if shares else 'cpu'}")
    return dealt(by_node, min(most, photos / (_PHOTOS_A_GPU_ACTOR if shares else _PHOTOS_AN_ACTOR)))


def further_places(settings: Settings, photos: int, taken: Sequence[Place]) -> list[Place]:
    """More actors for a long ingest, up to FACEDEX_ACTORS. An autoscaler adds nodes for those that find no room."""
    if settings.warm_actors or not (settings.actors and cluster_address()):
        return []
    return [taken[0]] * (min(settings.actors, photos // _PHOTOS_WORTH_WAITING) - len(taken))


def _warm(by_node: dict[str, list[Place]], most: float, name: str) -> list[Place]:
    """Warm actors mostly wait, so they reserve no cores: a reindex would never get any."""
    pinned = {
        node: [{**place, "num_cpus": 0, "scheduling_strategy": runtime.on_node(node)} for place in places]
        for node, places in by_node.items()
    }
    return [{**place, "name": f"{name}-{number}"} for number, place in enumerate(dealt(pinned, most))]


def gpu_shares(settings: Settings) -> dict[str, list[Place]]:
    """By node, the shares that its GPUs are split into: as many as its cores can feed and their memory can hold."""
    if settings.device is Device.CPU:
        return {}
    if settings.device is Device.CUDA:
        _await_gpu(settings.gpu_wait.total_seconds())
    nodes = {node: resources for node, resources in runtime.nodes().items() if resources.get("GPU")}
    shares = {}
    for (node, resources), cards in zip(nodes.items(), _cards_of(tuple(nodes)), strict=True):
        # Ray also counts GPUs that the NVIDIA driver does not know. Their actors find that out, and say so.
        room = min((card.memory // _GPU_BYTES_AN_ACTOR for card in cards), default=_ACTORS_A_GPU)
        sharing = max(1, min(_ACTORS_A_GPU, room, int(resources["CPU"] // resources["GPU"])))
        count = int(min(resources["CPU"], sharing * resources["GPU"]))
        shares[node] = [{"num_gpus": math.floor(1000 / sharing) / 1000}] * count
    return shares


def dealt(by_node: dict[str, list[Place]], most: float) -> list[Place]:
    """At least one and at most `most` of the places, from each node in turn. Each takes a core unless it says not."""
    turns = itertools.zip_longest(*by_node.values())
    # A cluster that scales from zero answers the request for one place with a node.
    places = [{"num_cpus": 1, **place} for turn in turns for place in turn if place is not None] or [{"num_cpus": 1}]
    if not cluster_address():
        each = _GPU_ACTOR_BYTES if "num_gpus" in places[0] else _ACTOR_BYTES
        most = min(most, psutil.virtual_memory().available // each)
    return places[: max(1, math.ceil(min(most, len(places))))]


def homes(slots: int, nodes: Sequence[str]) -> list[str]:
    """The node of each slot. Nodes get equal numbers of slots, and every process computes the same.

    This is rendezvous hashing with a bound on the load.
    """
    chosen: list[str] = []
    loads = dict.fromkeys(nodes, 0)
    for slot in range(slots if nodes else 0):
        least = min(loads.values())
        chosen.append(max((key_of(f"{slot} {node}"), node) for node in nodes if loads[node] == least)[1])
        loads[chosen[-1]] += 1
    return chosen


def own_device(asked: Device) -> Device:
    """The device for this actor. Ray does not hide the GPUs from an actor that was given none."""
    return asked if ray.get_gpu_ids() else Device.CPU


@cache
def _cards_of(nodes: tuple[str, ...]) -> list[list[gpus.Gpu]]:
    return runtime.on_nodes(gpus.visible, nodes)


def _await_gpu(seconds: float) -> None:
    def present() -> bool:
        return any(node.get("GPU") for node in runtime.nodes().values())

    if present():
        return
    if not cluster_address():
        raise ClusterError("Ray sees no GPU on this machine. Leave out --device cuda.")
    logger.info("The cluster has no GPU. Waiting up to %.0f s for one.", seconds)
    demand = ray.util.placement_group([{"GPU": 1}])  # which is what an autoscaler acts on
    try:
        deadline = time.monotonic() + seconds
        while not present():
            if time.monotonic() > deadline:
                raise ClusterError(f"No GPU joined the cluster in {seconds:.0f} s. Add one, or raise FACEDEX_GPU_WAIT.")
            time.sleep(0.2)
    finally:
        ray.util.remove_placement_group(demand)
