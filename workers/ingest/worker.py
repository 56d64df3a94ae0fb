"""What runs inside an ingest actor: fetch photos, find their faces, write Parquet."""

import itertools
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from index.parallel import in_parts
from index.sources.pending import PendingPhoto
from index.sources.photo_files import read_photo
from index.sources.source import Source
from index.tables.keys import content_hash
from index.tables.segments import write_segment
from schemas.errors import ArchivedError, InputError, MissingObjectError, PhotoError, StorageError
from schemas.limits import check_size
from schemas.log import Recipe
from schemas.options import Device, Failure
from workers.ingest.batches import BATCH_SECONDS, Assignment, BatchResult
from workers.ingest.enrolment import Description, PhotoRows, Sighting
from workers.models.gallery_pack import gallery_pack
from workers.vision.devices import gpu_fault
from workers.vision.metadata import Metadata
from workers.vision.pipeline import Faces, Pipeline

_PARALLEL_READS = 32
_LOOKED_UP_TOGETHER = 128


class _Files(NamedTuple):
    data: bytes
    content: str  # the hash of `data`
    sidecar: bytes | PhotoError | None


Fetched = _Files | PhotoError | None  # None if the photo is gone


class PhotoWorker:
    def __init__(self, recipe: Recipe, model: str | None, device: Device, cache: Path) -> None:
        self._pipeline = Pipeline(gallery_pack(recipe, model), cache, device)
        self._gpu_fault = None if device is Device.CPU else gpu_fault()
        self._last_job = ""

    def process(self, assignment: Assignment, photos: list[PendingPhoto]) -> BatchResult:
        deadline = time.monotonic() + BATCH_SECONDS
        if assignment.job != self._last_job:
            assignment.view.require_lease(assignment.job)
            self._last_job = assignment.job
        recipe = assignment.view.snapshot.recipe
        batch = _Batch(assignment, photos, deadline)
        readers = ThreadPoolExecutor(_PARALLEL_READS if assignment.source.is_remote else 2)
        try:
            for result in self._pipeline.process(batch.new_contents(readers), recipe.quality, recipe.min_face):
                batch.record_next(result)
        finally:
            readers.shutdown(wait=False, cancel_futures=True)
        if self._gpu_fault:
            batch.rows.tally[f"gpu_unused.{self._gpu_fault}"] = 1
        return _written(assignment, batch.rows, photos, list(batch.unread))

    def give_up(self, assignment: Assignment, photo: PendingPhoto, cause: str) -> BatchResult:
        """Record a photo that takes its actor down, without opening it."""
        rows = PhotoRows(assignment.view, assignment.source, [photo])
        rows.fail(photo, PhotoError(Failure.CRASHED, cause))
        return _written(assignment, rows, [photo], [])


class _Batch:
    """Tracks the photos of one batch through the pipeline, which sees each distinct content only once."""

    def __init__(self, assignment: Assignment, photos: list[PendingPhoto], deadline: float) -> None:
        self.rows = PhotoRows(assignment.view, assignment.source, photos)
        self.unread: deque[PendingPhoto] = deque()
        self._source = assignment.source
        self._deadline = deadline
        # Both are keyed by content hash. `_waiting` is in the order in which the contents entered the pipeline.
        self._waiting: dict[str, list[PendingPhoto]] = {}
        self._outcomes: dict[str, Sighting | PhotoError] = {}
        self._descriptions: dict[str, Description] = {}  # by photo
        for photo in photos:
            if self.rows.still_holds(photo):
                self.rows.keep(photo)
            else:
                self.unread.append(photo)

    def new_contents(self, readers: ThreadPoolExecutor) -> Iterator[bytes]:
        """Yield the bytes that need the pipeline and record every other photo at once. Stops at the deadline."""
        for fetched in self._fetch_in_order(readers):
            photo = self.unread.popleft()
            if isinstance(fetched, PhotoError):
                self.rows.fail(photo, fetched)
            elif fetched is None:
                self.rows.tally["vanished"] += 1
            else:
                self._descriptions[photo.photo] = _described(photo, fetched)
                if self._admit(photo, fetched.content):
                    self.rows.tally["embedded"] += 1
                    yield fetched.data
            if time.monotonic() > self._deadline:
                return

    def record_next(self, result: Faces | PhotoError) -> None:
        """Record the pipeline's next result for every photo that has that content."""
        content = next(iter(self._waiting))
        outcome = result if isinstance(result, PhotoError) else Sighting.of(result)
        self._outcomes[content] = outcome
        for photo in self._waiting.pop(content):
            self._record(photo, content, outcome)

    def _fetch_in_order(self, readers: ThreadPoolExecutor) -> Iterator[Fetched]:
        """Read the unread photos, and look their contents up in the gallery in groups."""
        coming = readers.map(partial(_fetch, self._source), list(self.unread))
        first = list(itertools.islice(coming, _PARALLEL_READS))  # work starts after one round of reads
        for part in itertools.chain([first], in_parts(coming, _LOOKED_UP_TOGETHER)):
            self.rows.look_up(fetched.content for fetched in part if isinstance(fetched, _Files))
            yield from part

    def _admit(self, photo: PendingPhoto, content: str) -> bool:
        """Record the photo if its content is known, or else queue it. True if the content must enter the pipeline."""
        if self.rows.still_holds(photo, content):
            self.rows.keep(photo, self._descriptions[photo.photo])
            return False
        if outcome := self._outcomes.get(content) or self.rows.seen_before(content):
            self._record(photo, content, outcome)
            return False
        is_first = content not in self._waiting
        self._waiting.setdefault(content, []).append(photo)
        return is_first

    def _record(self, photo: PendingPhoto, content: str, outcome: Sighting | PhotoError) -> None:
        if isinstance(outcome, PhotoError):
            self.rows.fail(photo, outcome)
        else:
            self.rows.add(photo, content, outcome, self._descriptions[photo.photo])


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
    return _Files(data, content_hash(data), read_photo(photo.sidecar) if photo.sidecar else None)


def _described(photo: PendingPhoto, files: _Files) -> Description:
    metadata = Metadata(files.data)
    if photo.regions is None:
        return Description(metadata.taken)
    if not isinstance(files.sidecar, PhotoError):
        with suppress(ValueError):
            return Description(metadata.taken, metadata.regions(files.sidecar))
    return Description(metadata.taken, readable=False)


def _written(
    assignment: Assignment, rows: PhotoRows, photos: list[PendingPhoto], unfinished: list[PendingPhoto]
) -> BatchResult:
    left = set(unfinished)
    finished = [photo.photo for photo in photos if photo not in left]
    segment = write_segment(assignment.view.objects, assignment.job, rows.edit())
    return BatchResult(segment if segment.files else None, rows.tally, finished, unfinished)
