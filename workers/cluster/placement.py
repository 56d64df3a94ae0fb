"""How many ingest actors there are, and what each takes of the cluster."""

import itertools
import logging
import math
import time

import psutil
import ray

from schemas.errors import ClusterError
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.settings import Settings
from workers.cluster import runtime
from workers.cluster.pool import Place

_ACTOR_BYTES = 1 << 30
_ACTORS_A_GPU = 8  # decoding takes several cores to keep up with one GPU, and each actor about 1.5 GB of its memory

logger = logging.getLogger(__name__)


def places_for(settings: Settings, most: float, model: str) -> list[Place]:
    """Ray's options for each ingest actor: at least one actor, and the rest dealt round-robin over the nodes."""
    if settings.device is Device.CUDA:
        _await_gpu(settings.gpu_wait.total_seconds())
    nodes = runtime.nodes()
    with_gpus = {} if settings.device is Device.CPU else {id_: node for id_, node in nodes.items() if node.get("GPU")}
    by_node = [_on_node(id_, node, bool(with_gpus), settings.warm_actors) for id_, node in (with_gpus or nodes).items()]
    places = [place for turn in itertools.zip_longest(*by_node) for place in turn if place]
    if not cluster_address():
        most = min(most, psutil.virtual_memory().available // _ACTOR_BYTES)
    count = math.ceil(min(most, settings.actors or len(places)))
    places = places[: max(1, count)]
    if not places:
        places = [{"num_cpus": 1}]  # a cluster that scales from zero answers this request with a node
    if settings.warm_actors:
        kind = "cuda" if with_gpus else "cpu"
        return [{**place, "name": f"{model}-{kind}-{number}"} for number, place in enumerate(places)]
    return places


def own_device() -> Device:
    """The device that Ray gave this actor. Ray does not hide the GPUs from an actor that was given none."""
    return Device.CUDA if ray.get_gpu_ids() else Device.CPU


def _on_node(id_: str, node: dict[str, float], on_gpu: bool, warm: bool) -> list[Place]:
    # Warm actors mostly wait, so they reserve no cores: a reindex would never get any.
    place: Place = {"num_cpus": 0, "scheduling_strategy": runtime.on_node(id_)} if warm else {"num_cpus": 1}
    if not on_gpu:
        return [place] * int(node["CPU"])
    sharing = max(1, min(_ACTORS_A_GPU, int(node["CPU"] // node["GPU"])))
    count = int(min(node["CPU"], sharing * node["GPU"]))
    return [{**place, "num_gpus": math.floor(1000 / sharing) / 1000}] * count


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
