"""A job: one writer's lease, its view of the gallery, and its commits."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Self, TypeVar

import numpy as np

from index.log.commits import Log
from index.log.leases import HeldLease
from index.objects.interface import Objects
from index.tables.keys import among, distinct
from index.tables.parquet import ints, read_file
from index.tables.segments import Edit, Segment, write_segment
from index.tables.view import View
from schemas.arrays import Ints
from schemas.errors import GalleryError
from schemas.log import Change, Snapshot, TableFile

Outcome = TypeVar("Outcome")


class Job:
    """Use as a context manager. `view` stays fixed until `refresh`; `head` follows the log."""

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.id = uuid.uuid4().hex
        self._log = Log(objects)
        self.head = self._log.require()
        self.view = View(objects, self.head)
        self._fingerprint = self.head.fingerprint
        self._foreign_files: list[TableFile] = []  # other jobs' edits since `view`, not yet read
        self._foreign_keys: Ints = np.empty(0, np.int64)
        self._killed: set[int] = set()  # by this job since `view`
        self._lease = HeldLease(objects, self.id, lambda: self.view.snapshot.version)

    def __enter__(self) -> Self:
        self._lease.take()
        self.refresh()  # only what is live once the lease exists is sure to be spared
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def refresh(self) -> None:
        """Move `view` to the newest snapshot. Segments written from the old view must not be committed after."""
        self.catch_up()
        self.view = View(self.objects, self.head)
        self._foreign_files, self._foreign_keys, self._killed = [], np.empty(0, np.int64), set()

    def publish(self, prepare: Callable[[Snapshot], Change | None]) -> bool:
        """Commit what `prepare` makes of the newest snapshot, asking again after each lost race."""
        while True:
            self.catch_up()
            if self.head.fingerprint != self._fingerprint:
                raise GalleryError("The gallery moved to another model while this ran. Run it again.")
            change = prepare(self.head)
            if change is None:
                return False
            if snapshot := self._log.append(self.head, change, self.id):
                self.head = snapshot
                return True

    def commit(self, segments: Sequence[Segment]) -> list[bool]:
        """Commit the segments that rest on nothing that has changed since `view`; say which those were."""
        self.publish(lambda head: _combined(compress(segments, self._still_hold(segments)), head.next_serial))
        landed = self._still_hold(segments)
        self._killed.update(serial for segment in compress(segments, landed) for serial in segment.killed)
        return landed

    def apply(self, plan: Callable[[View], tuple[Edit, Outcome]]) -> Outcome:
        """Commit the edit that `plan` makes of the newest view, planning again after each conflict."""
        while True:
            self.refresh()
            edit, outcome = plan(self.view)
            segment = write_segment(self.objects, self.id, edit)
            if not segment.files or all(self.commit([segment])):
                return outcome

    def derived(self, change: Change) -> Change:
        """Complete a change that publishes copies of `view`'s rows.

        A purge that ran meanwhile has forgotten the dead rows that it found in no file, and these copies have them.
        """
        then = self.view.snapshot
        if self.head.purge == then.purge:
            return change
        added = (file for commit in self._log.since(then.version) for file in commit.change.added)
        dead = {file for file in (*then.files, *added) if file.table == "dead"} - set(self.head.files)
        erases = self.head.erased > then.purge.covers
        return change.model_copy(update={"added": (*change.added, *dead), "erases": erases})

    def catch_up(self) -> None:
        for commit in self._log.since(self.head.version):
            if self.id in commit.change.revoked:
                raise GalleryError("This job was silent for so long that its lease was revoked. Run it again.")
            if not commit.change.rewrites:
                self._foreign_files += [file for file in commit.change.added if file.table != "links"]
            self.head = self.head.after(commit.change, commit.format)

    def _still_hold(self, segments: Sequence[Segment]) -> list[bool]:
        holds, killed = [], set[int]()
        for segment in segments:
            # A job's own batches have different photos, but can meet in a face that stands for copies.
            apart = self._killed.isdisjoint(segment.killed) and killed.isdisjoint(segment.killed)
            holds.append(apart and not among(segment.keys, self._touched()).any())
            killed.update(segment.killed if holds[-1] else ())
        return holds

    def _touched(self) -> Ints:
        if self._foreign_files:
            parts = (rows for file in self._foreign_files for rows in read_file(self.objects, file, []))
            self._foreign_keys = distinct(self._foreign_keys, *(ints(rows, "key") for rows in parts))
            self._foreign_files = []
        return self._foreign_keys


def _combined(segments: Iterable[Segment], first_serial: int) -> Change | None:
    added: list[TableFile] = []
    counts: Counter[str] = Counter()
    base, erases = first_serial, False
    for segment in segments:
        # Dead rows name serials that were given out earlier, so they take no base.
        added += [file if file.table == "dead" else file.model_copy(update={"base": base}) for file in segment.files]
        counts.update(segment.counts)
        base += segment.serials
        erases |= segment.erases
    return (
        Change(added=tuple(added), serials=base - first_serial, counts=dict(counts), erases=erases) if added else None
    )
