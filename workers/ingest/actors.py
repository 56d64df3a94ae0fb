"""The driver's side of the ingest actors."""

import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

from index.sources.pending import PendingPhoto
from schemas.errors import ActorLostError
from schemas.log import Recipe
from schemas.options import Device
from schemas.privacy import cluster_address
from schemas.settings import NodeCache, Settings
from workers.cluster.child import ChildActor
from workers.ingest.batches import BATCH_SECONDS, Assignment, BatchResult

if TYPE_CHECKING:
    from workers.cluster.pool import ActorPool

_FEW_PHOTOS = 48  # one core is through with so many before Ray has started


class PhotoActors:
    """A single actor, which `call` reaches."""

    def __init__(self, call: Callable[..., BatchResult], settings: Settings) -> None:
        self._call = partial(call, timeout=BATCH_SECONDS + settings.photo_timeout)

    def count_for(self, photos: int) -> int:
        """The number of actors, after asking for more if this many photos are worth it."""
        return 1

    def wait_until_started(self) -> None:
        pass

    def _shared(self, assignment: Assignment) -> object:
        return assignment

    def process(self, assignment: Assignment, photos: list[PendingPhoto]) -> BatchResult:
        """If the actor is lost, its photos come back as suspects. A suspect photo that loses a second actor fails."""
        try:
            return self._call("process", self._shared(assignment), photos)
        except ActorLostError as error:
            if not photos[0].suspect:
                return BatchResult(None, Counter(), [], [photo._replace(suspect=True) for photo in photos])
            try:
                return self._call("give_up", self._shared(assignment), photos[0], str(error))
            except ActorLostError:
                return BatchResult(None, Counter(), [], photos)


class RayActors(PhotoActors):
    def __init__(self, pool: ActorPool, settings: Settings) -> None:
        super().__init__(pool.call, settings)
        self._pool, self._settings = pool, settings
        self._share = lru_cache(maxsize=1)(pool.share)

    def count_for(self, photos: int) -> int:
        from workers.cluster.placement import further_places

        self._pool.add(further_places(self._settings, photos, self._pool.places))
        return self._pool.size

    def wait_until_started(self) -> None:
        self._pool.wait_until_started()

    def _shared(self, assignment: Assignment) -> object:
        return self._share(assignment)


@contextmanager
def photo_actors(
    recipe: Recipe, settings: Settings, photos: Callable[[], float], counted: bool = False
) -> Iterator[PhotoActors]:
    """Start the ingest actors. `photos` returns the number of photos to come.

    Unless those are `counted` already, Ray starts before it is called.
    """
    make = partial(_worker, recipe, settings.model, settings.node_cache)
    if counted and photos() <= _FEW_PHOTOS and not _needs_ray(settings):
        with ChildActor(partial(make, Device.CPU)) as child:
            yield PhotoActors(child.call, settings)
        return
    from workers.cluster import runtime
    from workers.cluster.placement import own_device, places_for
    from workers.cluster.pool import ActorPool

    with runtime.connected():
        assert recipe.model
        places, device = places_for(settings, photos(), recipe.model.fingerprint), settings.device
        with ActorPool(lambda: make(own_device(device)), places) as pool:
            yield RayActors(pool, settings)


def _needs_ray(settings: Settings) -> bool:
    is_running = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(cluster_address() or is_running or settings.warm_actors or settings.device is Device.CUDA)


def _worker(recipe: Recipe, model: str | None, cache: NodeCache, device: Device) -> Any:
    from workers.ingest.worker import PhotoWorker  # the driver need not load OpenVINO
    from workers.vision.decoding import use_large_pillow_blocks

    use_large_pillow_blocks()
    return PhotoWorker(recipe, model, device, cache.path)
