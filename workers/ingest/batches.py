"""What the driver and the actors send each other, and how pending photos are cut into batches."""

import math
from collections import Counter, deque
from collections.abc import Iterable
from dataclasses import dataclass

from index.sources.pending import PendingPhoto
from index.sources.source import Source
from index.tables.segments import Segment
from index.tables.view import View

BATCH_SECONDS = 10  # an actor hands back what it has not started by then, so work is committed often
_MOST_PHOTOS = 512
_LEAST_PHOTOS, _LEAST_IN_A_LONG_RUN = 4, 48  # each batch costs a few round trips to the store
_FOR_COPIES = 8  # extra photos that a batch may take to keep equal-sized files together, as they may be copies
_MOST_BYTES = 96 << 20  # read ahead by one actor


@dataclass(frozen=True)
class Assignment:
    """What all batches of one pass over a source share."""

    job: str
    view: View
    source: Source


@dataclass(frozen=True)
class BatchResult:
    segment: Segment | None
    tally: Counter[str]
    finished: list[str]
    unfinished: list[PendingPhoto]


class Backlog:
    def __init__(self, photos: Iterable[PendingPhoto], count: int, actors: int) -> None:
        self._photos, self._left, self._actors = iter(photos), count, actors
        self._least = max(_LEAST_PHOTOS, min(_LEAST_IN_A_LONG_RUN, count // (16 * actors)))
        self._returned: deque[PendingPhoto] = deque()

    def take(self) -> list[PendingPhoto]:
        """The next batch, empty if no photos are left. Batches shrink near the end, so that actors finish together."""
        most = min(_MOST_PHOTOS, max(self._least, math.ceil(self._left / (2 * self._actors))))
        batch: list[PendingPhoto] = []
        size = 0
        while len(batch) < most + _FOR_COPIES and size < _MOST_BYTES:
            photo = self._returned.popleft() if self._returned else next(self._photos, None)
            if photo is None:
                break
            if batch and (photo.suspect or (len(batch) >= most and photo.size != batch[-1].size)):
                self._returned.appendleft(photo)
                break
            batch.append(photo)
            size += photo.size
            if photo.suspect:
                break  # alone, it can take no other photo down with it
        self._left -= len(batch)
        return batch

    def give_back(self, photos: list[PendingPhoto]) -> None:
        self._returned += photos
        self._left += len(photos)
