"""What runs inside an ingest actor: fetch photos, find their faces, write Parquet."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from index.parallel import in_parts
from index.sources.pending import PendingPhoto
from index.sources.source import Source
from index.tables.keys import content_hash
from index.tables.segments import write_segment
from schemas.errors import ArchivedError, InputError, MissingObjectError, PhotoError, StorageError
from schemas.limits import check_size
from schemas.log import Recipe
from schemas.options import Device, Failure
from workers.ingest.batches import BATCH_SECONDS, Assignment, BatchResult
from workers.ingest.enrolment import PhotoRows, Sighting
from workers.models.gallery_pack import gallery_pack
from workers.vision.pipeline import Pipeline

_PARALLEL_READS = 32
_LOOKED_UP_TOGETHER = 128

Fetched = tuple[bytes, str] | PhotoError | None  # bytes and their hash; None if the photo is gone


class PhotoWorker:
    def __init__(self, recipe: Recipe, model: str | None, device: Device, cache: Path) -> None:
        self._pipeline = Pipeline(gallery_pack(recipe, model), cache, device)
        self._last_job = ""

    def process(self, assignment: Assignment, photos: list[PendingPhoto]) -> BatchResult:
        deadline = time.monotonic() + BATCH_SECONDS
        if assignment.job != self._last_job:
            assignment.view.require_lease(assignment.job)
            self._last_job = assignment.job
        recipe = assignment.view.snapshot.recipe
        rows = PhotoRows(assignment.view, assignment.source, photos)
        unread: deque[PendingPhoto] = deque()
        for photo in photos:
            if rows.still_holds(photo):
                rows.keep(photo)
            else:
                unread.append(photo)

        waiting: dict[str, list[PendingPhoto]] = {}  # by content, in the order that it entered the pipeline
        outcomes: dict[str, Sighting | PhotoError | None] = {}
        readers = ThreadPoolExecutor(_PARALLEL_READS if assignment.source.is_remote else 2)

        def settle(photo: PendingPhoto, content: str, outcome: Sighting | PhotoError) -> None:
            if isinstance(outcome, PhotoError):
                rows.fail(photo, outcome)
            else:
                rows.add(photo, content, outcome)

        def fetches() -> Iterator[Fetched]:
            coming = readers.map(partial(_fetch, assignment.source), list(unread))
            first = list(itertools.islice(coming, _PARALLEL_READS))  # work starts after one round of reads
            for part in itertools.chain([first], in_parts(coming, _LOOKED_UP_TOGETHER)):
                rows.look_up(fetched[1] for fetched in part if isinstance(fetched, tuple))
                yield from part

        def unseen() -> Iterator[bytes]:
            for fetched in fetches():
                photo = unread.popleft()
                if isinstance(fetched, PhotoError):
                    rows.fail(photo, fetched)
                elif fetched is None:
                    rows.tally["vanished"] += 1
                elif rows.still_holds(photo, content := fetched[1]):
                    rows.keep(photo)
                elif outcome := outcomes.get(content) or rows.seen_before(content):
                    settle(photo, content, outcome)
                else:
                    waiting.setdefault(content, []).append(photo)
                    if len(waiting[content]) == 1:
                        rows.tally["embedded"] += 1
                        yield fetched[0]
                if time.monotonic() > deadline:
                    return

        try:
            for result in self._pipeline.process(unseen(), recipe.quality, recipe.min_face):
                content = next(iter(waiting))
                outcomes[content] = outcome = result if isinstance(result, PhotoError) else Sighting.of(result)
                for photo in waiting.pop(content):
                    settle(photo, content, outcome)
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
        return _written(assignment, rows, photos, list(unread))

    def give_up(self, assignment: Assignment, photo: PendingPhoto, cause: str) -> BatchResult:
        """Record a photo that takes its actor down, without opening it."""
        rows = PhotoRows(assignment.view, assignment.source, [photo])
        rows.fail(photo, PhotoError(Failure.CRASHED, cause))
        return _written(assignment, rows, [photo], [])


def _fetch(source: Source, photo: PendingPhoto) -> Fetched:
    if photo.bad_name:
        return PhotoError(Failure.BAD_NAME, "its name is not valid UTF-8; rename it")
    try:
        check_size(photo.size)
        data = source.read(photo.photo)
    except PhotoError as error:
        return error
    except MissingObjectError:
        if source.is_unseen:  # or it would look like deleted photos
            raise InputError(
                f"A Ray worker cannot see {source.objects.uri}. Put the photos on S3 or on a shared disk."
            ) from None
        return None
    except StorageError as error:
        return PhotoError(Failure.ARCHIVED if isinstance(error, ArchivedError) else Failure.UNREADABLE, str(error))
    return data, content_hash(data)


def _written(
    assignment: Assignment, rows: PhotoRows, photos: list[PendingPhoto], unfinished: list[PendingPhoto]
) -> BatchResult:
    left = set(unfinished)
    finished = [photo.photo for photo in photos if photo not in left]
    segment = write_segment(assignment.view.objects, assignment.job, rows.edit())
    return BatchResult(segment if segment.files else None, rows.tally, finished, unfinished)
