"""A job: one writer's lease, its view of the gallery, and its commits."""

import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Self

import numpy as np

from index.store.keys import among
from index.store.log import Log, lease_key
from index.store.objects import Objects
from index.store.parquet import ints, read_file
from index.store.segments import Segment
from index.store.view import View
from schemas.arrays import Ints
from schemas.errors import FacedexError, GalleryError
from schemas.log import Change, Lease, Snapshot, TableFile

LEASE_SECONDS = 600


class Job:
    """Use as a context manager. `view` stays fixed until `refresh`; `head` follows the log."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.id = uuid.uuid4().hex
        self._log = Log(objects)
        self.head = self._log.require()
        self.view = View(objects, self.head)
        self._foreign_files: list[TableFile] = []  # other jobs' edits since `view`, not yet read
        self._foreign_keys: Ints = np.empty(0, np.int64)
        self._finished = threading.Event()
        self._renewal = threading.Thread(target=self._keep_lease, daemon=True)

    def __enter__(self) -> Self:
        self._write_lease()
        self._renewal.start()
        self.refresh()  # only what is live once the lease exists is sure to be spared
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._renewal.join()
        with suppress(FacedexError):  # a lease that is left behind expires
            self.objects.delete(lease_key(self.id))

    def refresh(self) -> None:
        """Move `view` to the newest snapshot. Segments written from the old view must not be committed after."""
        self.catch_up()
        self.view = View(self.objects, self.head)
        self._foreign_files, self._foreign_keys = [], np.empty(0, np.int64)

    def publish(self, prepare: Callable[[Snapshot], Change | None]) -> bool:
        """Commit what `prepare` makes of the newest snapshot, asking again after each lost race."""
        while True:
            self.catch_up()
            change = prepare(self.head)
            if change is None:
                return False
            if snapshot := self._log.append(self.head, change, self.id):
                self.head = snapshot
                return True

    def commit(self, segments: Sequence[Segment]) -> list[bool]:
        """Commit the segments whose photos no other job has touched since `view`; say which those were."""
        landed: list[bool] = []

        def prepare(head: Snapshot) -> Change | None:
            landed[:] = [not among(segment.keys, self._touched()).any() for segment in segments]
            return _combined([s for s, clear in zip(segments, landed, strict=True) if clear], head.next_serial)

        self.publish(prepare)
        return landed

    def catch_up(self) -> None:
        for commit in self._log.since(self.head.version):
            if self.id in commit.change.revoked:
                raise GalleryError("This job was silent for so long that its lease was revoked. Run it again.")
            if not commit.change.removed:  # a compaction moves rows and changes none
                self._foreign_files += [file for file in commit.change.added if file.table != "links"]
            self.head = self.head.after(commit.change)

    def _touched(self) -> Ints:
        if self._foreign_files:
            parts = (rows for file in self._foreign_files for rows in read_file(self.objects, file, []))
            self._foreign_keys = np.unique(np.concatenate([self._foreign_keys, *(ints(p, "key") for p in parts)]))
            self._foreign_files = []
        return self._foreign_keys

    def _write_lease(self) -> None:
        lease = Lease(version=self.view.snapshot.version, expires=time.time() + LEASE_SECONDS)
        self.objects.put(lease_key(self.id), lease.model_dump_json().encode())

    def _keep_lease(self) -> None:
        while not self._finished.wait(LEASE_SECONDS / 10):
            with suppress(FacedexError):  # nine more tries fit before it expires
                self._write_lease()


def _combined(segments: Sequence[Segment], first_serial: int) -> Change | None:
    added: list[TableFile] = []
    counts: Counter[str] = Counter()
    base = first_serial
    for segment in segments:
        # Dead rows name serials that were given out earlier, so they take no base.
        added += [file if file.table == "dead" else file.model_copy(update={"base": base}) for file in segment.files]
        counts.update(segment.counts)
        base += segment.serials
    return Change(added=tuple(added), serials=base - first_serial, counts=dict(counts)) if added else None
