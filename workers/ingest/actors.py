"""The driver's side of the ingest actors."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from index.sources.pending import PendingPhoto
from schemas.log import Recipe
from schemas.options import Device
from schemas.settings import NodeCache, Settings
from workers.cluster import runtime
from workers.cluster.placement import further_places, own_device, places_for
from workers.cluster.pool import ActorLostError, ActorPool
from workers.ingest.batches import BATCH_SECONDS, Assignment, BatchResult


class PhotoActors:
    def __init__(self, pool: ActorPool, settings: Settings) -> None:
        self._pool, self._settings = pool, settings
        self.wait_until_started = pool.wait_until_started
        self._shared = lru_cache(maxsize=1)(pool.share)  # an assignment has the snapshot, which grows with the gallery
        self._call: Callable[..., BatchResult] = partial(pool.call, timeout=BATCH_SECONDS + settings.photo_timeout)

    def count_for(self, photos: int) -> int:
        """The number of actors, after asking for more if this many photos are worth it."""
        self._pool.add(further_places(self._settings, photos, self._pool.places))
        return self._pool.size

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


@contextmanager
def photo_actors(recipe: Recipe, settings: Settings, photos: Callable[[], float]) -> Iterator[PhotoActors]:
    """Start the ingest actors. `photos` returns the number of photos to come, and is called once Ray is running."""
    with runtime.connected():
        assert recipe.model
        places = places_for(settings, photos(), recipe.model.fingerprint)
        with ActorPool(partial(_worker, recipe, settings.model, settings.device, settings.node_cache), places) as pool:
            yield PhotoActors(pool, settings)


def _worker(recipe: Recipe, model: str | None, device: Device, cache: NodeCache) -> Any:
    from workers.ingest.worker import PhotoWorker  # the driver need not load OpenVINO
    from workers.vision.decoding import use_large_pillow_blocks

    use_large_pillow_blocks()
    return PhotoWorker(recipe, model, own_device(device), cache.path)
