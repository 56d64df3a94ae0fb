"""Deciding whether two faces match: by the gallery's threshold, raised by the penalties of poor faces."""

import hashlib
import threading
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from cachetools import LRUCache, cached

from index.matching.thresholds import HIGHEST, stretch, threshold_for
from index.objects.interface import Objects
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import GalleryError, MissingObjectError
from schemas.log import Blob
from schemas.readability import NO_PENALTIES, Readability
from schemas.results import Threshold
from schemas.snapshot import Snapshot


@dataclass(frozen=True)
class Matcher:
    """A snapshot's calibration together with the penalties of poor faces."""

    snapshot: Snapshot
    readability: Readability

    @classmethod
    def of(cls, view: View) -> Self:
        """The view's matcher, with the penalties that the gallery's last calibration stored."""
        stored = view.snapshot.calibration and view.snapshot.calibration.readability
        return cls(view.snapshot, _read(view.objects, stored) if stored else NO_PENALTIES)

    def after(self, view: View) -> Self:
        """The matcher for a later snapshot of the same model.

        A calibration or poor regions that were worked out in memory are kept until the gallery stores its own.
        """
        calibration = view.snapshot.calibration
        if not (calibration and calibration.readability):
            return replace(self, snapshot=view.snapshot.model_copy(update={"calibration": self.snapshot.calibration}))
        stored = self.of(view).readability
        return type(self)(view.snapshot, replace(stored, pack=stored.pack or self.readability.pack))

    def threshold(self, rate: float, faces: int) -> Threshold:
        """The threshold for readable faces, which a share `rate` of strangers reach against any of `faces` faces."""
        return threshold_for(self.snapshot, rate, faces)

    def needed(self, a: Floats, b: Floats, rate: float, faces: int) -> Floats:
        """The score that each of the vectors `a` needs against each of `b`, as (len(a), len(b))."""
        penalties = self.readability.penalties(a)[:, None] + self.readability.penalties(b)
        return raised(self.threshold(rate, faces).threshold, penalties)


def raised(threshold: float, penalties: Floats) -> Floats:
    """The threshold for pairs with these sums of penalties. Unreadable faces match only copies of themselves."""
    higher = np.tanh(stretch(np.array(threshold)) + penalties.astype(np.float64))
    needed: Floats = np.minimum(HIGHEST, higher).round(4)
    return needed


@cached(LRUCache(4), lambda _, blob: blob.sha256, threading.Lock())
def _read(objects: Objects, blob: Blob) -> Readability:
    try:
        data = objects.get(blob.name)
    except MissingObjectError:
        data = b""
    if hashlib.sha256(data).hexdigest() != blob.sha256:
        raise GalleryError(f"{objects.uri}/{blob.name} is missing or damaged. Run `facedex reindex --full`.")
    return Readability.from_bytes(data)
