"""A job: one writer's lease, its view of the gallery, and its commits."""

import uuid
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from itertools import compress
from typing import Self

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
from schemas.log import Change, Grouped, TableFile
from schemas.snapshot import Snapshot


class Job:
    """A writer that commits optimistic transactions under a lease. Use it as a context manager.

    `view` is the snapshot that the job reads, and stays fixed until `refresh`. `head` follows the log.
    """

    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.id = uuid.uuid4().hex
        self._log = Log(objects)
        self.head = self._log.require()
        self.view = View(objects, self.head)
        self.commits_of_others = 0  # that `head` has passed
        self._fingerprint = self.head.fingerprint
        self._foreign_files: list[TableFile] = []  # other jobs' edits since `view`, not yet read
        self._foreign_keys: Ints = np.empty(0, np.int64)  # sorted; from those edits, once read
        self._killed: set[int] = set()  # serials of the rows that this job has removed since `view`
        self._lease = HeldLease(objects, self.id, lambda: self.view.snapshot.version)

    def __enter__(self) -> Self:
        self._lease.take()
        self.refresh()  # cleanup is sure to spare only the files that are live once the lease exists
        return self

    def __exit__(self, *_: object) -> None:
        self._lease.release()

    def refresh(self) -> None:
        """Move `view` to the newest snapshot. Segments written from the old view must not be committed after."""
        self.catch_up()
        self.view = View(self.objects, self.head)
        self._foreign_files = []
        self._foreign_keys = np.empty(0, np.int64)
        self._killed = set()

    def publish(self, prepare: Callable[[Snapshot], Change | None]) -> bool:
        """Commit the change that `prepare` makes for the newest snapshot, calling it again after each lost race.

        Returns False, with nothing committed, if `prepare` returns None.
        """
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
        """Commit the segments that conflict with no change since `view`. Returns whether each segment landed."""

        def prepare(head: Snapshot) -> Change | None:
            valid = compress(segments, self._conflict_free(segments))
            return _combined(valid, head.next_serial)

        self.publish(prepare)
        landed = self._conflict_free(segments)
        for segment in compress(segments, landed):
            self._killed.update(segment.killed)
        return landed

    def commit_grouping(self, edit: Edit, covers: int = 0) -> bool:
        """Commit an edit that decides who is who, unless it conflicts, or another such edit has landed since `view`.

        Two of them could otherwise give one name to two people without sharing a key.
        """
        segment, before = write_segment(self.objects, self.id, edit), self.view.snapshot.grouped
        grouped = Grouped(covers=max(covers, before.covers), edits=before.edits + 1)

        def prepare(head: Snapshot) -> Change | None:
            if head.grouped != before or not all(self._conflict_free([segment])):
                return None
            change = _combined([segment], head.next_serial) or Change()
            return change.model_copy(update={"grouped": grouped})

        return (not segment.files and covers <= before.covers) or self.publish(prepare)

    def apply[Outcome](self, plan: Callable[[View], tuple[Edit, Outcome]]) -> Outcome:
        """Commit the edit that `plan` makes of the newest view, planning again after each conflict."""
        while True:
            self.refresh()
            edit, outcome = plan(self.view)
            segment = write_segment(self.objects, self.id, edit)
            if not segment.files or all(self.commit([segment])):
                return outcome

    def derived(self, change: Change) -> Change:
        """Add the tombstones that are needed by a change that publishes copies of `view`'s rows.

        A purge since `view` has dropped the tombstones of the rows that no file held any more. The copies still hold
        those rows, so the tombstones have to come back.
        """
        base = self.view.snapshot
        if self.head.purge == base.purge:
            return change
        files = base.table("dead")
        for commit in self._log.since(base.version):
            files += commit.change.added
        dropped_tombstones = {file for file in files if file.table == "dead"} - set(self.head.table("dead"))
        erases = self.head.erased > base.purge.covers
        return change.model_copy(update={"added": (*change.added, *dropped_tombstones), "erases": erases})

    def catch_up(self) -> None:
        """Move `head` to the end of the log, noting other jobs' edits for conflict checks. Raises if revoked."""
        commits = list(self._log.since(self.head.version))
        if any(self.id in commit.change.revoked for commit in commits):
            raise GalleryError("This job was silent for so long that its lease was revoked. Run it again.")
        edits = (commit.change for commit in commits if not commit.change.rewrites)
        self._foreign_files += [file for edit in edits for file in edit.added if file.table != "links"]
        self.head = self.head.after(commits)
        self.commits_of_others += len(commits)

    def _conflict_free(self, segments: Sequence[Segment]) -> list[bool]:
        """Whether each segment is free of conflicts, with other jobs' commits and with this job's earlier segments."""
        verdicts = []
        killed: set[int] = set()  # by the segments accepted so far
        for segment in segments:
            # A job's own batches have different photos, but two can both rewrite a face that stands for copies.
            disjoint = self._killed.isdisjoint(segment.killed) and killed.isdisjoint(segment.killed)
            accepted = disjoint and not among(segment.keys, self._touched()).any()
            if accepted:
                killed.update(segment.killed)
            verdicts.append(accepted)
        return verdicts

    def _touched(self) -> Ints:
        """The sorted keys of the rows that other jobs have added or removed since `view`."""
        if self._foreign_files:
            parts = (rows for file in self._foreign_files for rows in read_file(self.objects, file, []))
            self._foreign_keys = distinct(self._foreign_keys, *(ints(rows, "key") for rows in parts))
            self._foreign_files = []
        return self._foreign_keys


def _combined(segments: Iterable[Segment], first_serial: int) -> Change | None:
    """One change that publishes the segments, with serials from `first_serial` on. None if they have no files."""
    added: list[TableFile] = []
    counts: Counter[str] = Counter()
    base = first_serial
    erases = False
    for segment in segments:
        for file in segment.files:
            # Tombstones name serials that were given out earlier, so they take no base.
            added.append(file if file.table == "dead" else file.model_copy(update={"base": base}))
        counts.update(segment.counts)
        base += segment.serials
        erases |= segment.erases
    if not added:
        return None
    return Change(added=tuple(added), serials=base - first_serial, counts=dict(counts), erases=erases)
