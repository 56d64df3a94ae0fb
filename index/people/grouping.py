"""Grouping a gallery's new faces, or all of its faces again, a batch and a commit at a time."""

import logging
from bisect import bisect_left
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index import memory
from index.build.planning import awaiting_templates
from index.build.release import build_release
from index.parallel import MapFunction
from index.people.batch import FEW, Batch, Seeds
from index.people.look_alikes import measure_look_alikes
from index.people.neighbours import LEAST_LISTS, lists_to_scan
from index.people.roll import stored_people
from index.people.settling import settle_labels
from index.search.fetching import stored_faces
from index.search.searcher import Searcher
from index.search.shard_set import numpy_on_one_thread
from index.search.sizing import EXACT_BELOW
from index.search.upkeep import upkeep_searcher
from index.tables.compaction import compact
from index.tables.job import Job
from index.tables.keys import key_ranges
from index.tables.mapped import MappedFiles
from index.tables.parquet import ints, kept, nulls, vectors_of
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import DiskFullError
from schemas.snapshot import Snapshot
from schemas.tables import MEMBERS

_VALUES_AT_ONCE, _MOST_FACES_AT_ONCE = 1 << 25, 1 << 17
_MOST_EXACT_PAIRS = 500_000_000  # of a new face and a face of the tail; past this, indexing the tail first is quicker
_WORTH_A_BUILD = 0.02  # share of the templates that belong with another
COLUMNS = ["face_id", "identity", "copies", "rejected", "copy_of", "embedding"]

logger = logging.getLogger(__name__)


class _New(NamedTuple):
    """A batch of rows of the face table."""

    seeds: Seeds
    rejected: pa.Table

    @classmethod
    def of(cls, searcher: Searcher, faces: pa.Table, in_all: int) -> Self:
        """`in_all` counts the new faces of all batches of this run."""
        searchable, vectors = searchable_among(faces, searcher.snapshot)
        seeds = Seeds.of(searcher, searchable, vectors, lists_to_scan(searcher.snapshot, in_all))
        return cls(seeds, faces.filter(~nulls(faces, "rejected")))


class Grouper:
    """Each method returns how many faces it has grouped. A batch that conflicts with another job is done again."""

    def __init__(self, job: Job, run: MapFunction, advance: Callable[[int], None] = lambda _: None) -> None:
        self._job, self._run, self._advance = job, run, advance
        self._searcher: Searcher | None = None  # it stays true through this grouper's commits, which change no face
        self._commits_of_others = 0  # when `_searcher` was opened
        self._mapped = MappedFiles(job.objects, job.id)

    def group_new(self) -> int:
        """Group the faces that were stored or relabelled since the last grouping."""
        settle_labels(self._job)
        head, grouped = self._job.head, 0
        if new := head.rows_since(head.grouped.covers):
            self._index_if_quicker(new)
        while serials := next_serials(self._view().snapshot, self._job.head.grouped.covers, head.next_serial):
            grouped += self._group_until_disturbed(serials, head.next_serial, new)
        self._let_go()
        measure_look_alikes(self._job, self._run)  # first, since the index is tuned for the threshold
        if awaiting_templates(self._view().snapshot):
            self._index_people()
        return grouped

    def group_all(self) -> int:
        """Group every face afresh. What users have said holds, and each id stays with most of the faces that had it."""
        self.group_new()
        head = self._job.head
        self._index_if_quicker(head.faces)
        done = 0
        # A face that was unreadable under an earlier model or calibration has no person.
        while serials := next_serials(self._view().snapshot, done, head.next_serial):
            faces = self._job.view.faces_from(serials, COLUMNS)
            has_none = stored_people(self._job.view.through(self._mapped), faces["face_id"]) == 0
            if self._commit(_New.of(self._opened(), faces.filter(has_none), head.faces)):
                done = serials.stop
        grouped = 0
        for people in key_ranges(1 + (head.faces + head.copies) // faces_at_once(head)):
            grouped += self._regroup(partial(_faces_of, people), head.faces)
        return grouped

    def regroup(self, faces: Sequence[str]) -> int:
        """Look for the people of some faces that have been taken out of theirs."""
        return self._regroup(lambda _: faces, len(faces))

    def _index_people(self) -> None:
        """Lay the index out by people. If much of the gallery was new, use that index to finish its groups."""
        if not build_release(self._job, self._run).retrained:
            return
        joined = self._place_lone_faces()
        self._let_go()
        release = self._view().snapshot.release
        if joined > _WORTH_A_BUILD * sum(shard.templates for shard in release.shards):
            try:
                build_release(self._job, self._run, full=True, shard_size=release.shard_size)
            except DiskFullError:  # the present index is right, only slower
                logger.warning(
                    "The disk has no room for a faster index. For one, run `facedex cleanup --grace 0s` and then "
                    "`facedex reindex --full`."
                )

    def _group_until_disturbed(self, serials: range, until: int, in_all: int) -> int:
        """Group batch after batch from these serials on, until another job has committed.

        While one batch is clustered, the next is read and searched for. Another job's commit wastes that work, so it
        begins only once a batch has passed undisturbed.
        """

        def prepared(view: View, serials: range) -> _New:
            return _New.of(searcher, view.faces_from(serials, COLUMNS), in_all)

        searcher, grouped = self._opened(), 0
        ahead: _New | None = None
        with numpy_on_one_thread(), ThreadPoolExecutor(1) as thread:
            while serials and self._searcher is searcher:
                view = self._job.view
                new, later = ahead or prepared(view, serials), next_serials(view.snapshot, serials.stop, until)
                coming = thread.submit(prepared, view, later) if later and grouped else None
                if not self._commit(new, serials.stop):
                    break
                grouped += len(new.seeds.faces)
                if later:
                    memory.give_back()
                ahead, serials = coming.result() if coming else None, later
                self._view()
        return grouped

    def _regroup(self, faces_in: Callable[[View], Sequence[str]], in_all: int) -> int:
        while True:
            view = self._view()
            seeds, batch = self._stored(faces_in(view), lists_to_scan(view.snapshot, in_all)), self._batch()
            batch.group(seeds, afresh=True)
            if self._landed(batch, len(seeds.faces)):
                return len(seeds.faces)

    def _place_lone_faces(self) -> int:
        """Search again for the faces that are alone, if they are few. Returns how many people have joined others.

        The larger a gallery is, the smaller the share of it that each face's first search has seen. An index of people
        takes a fraction of the work for the same share, so this scans as many lists in all as those searches did.
        """
        joined, head = 0, self._job.head
        for people in key_ranges(1 + head.faces // (FEW * faces_at_once(head))):
            while True:
                alone, faces = _lone_faces(people, self._view())
                if not alone or FEW * len(alone) > faces:
                    break
                batch = self._batch()
                batch.group(self._stored(alone, LEAST_LISTS * faces / len(alone)))
                if self._landed(batch, 0):
                    joined += len(batch.roll.successors)
                    break
        return joined

    def _stored(self, faces: Sequence[str], lists: float) -> Seeds:
        return Seeds.of(self._opened(), *stored_faces(self._opened(), faces, self._run), lists)

    def _commit(self, new: _New, covers: int = 0) -> bool:
        """False if the batch conflicted."""
        batch = self._batch()
        batch.add_unsearchable(new.rejected)
        batch.group(new.seeds)
        return self._landed(batch, len(new.seeds.faces), covers)

    def _batch(self) -> Batch:
        return Batch(self._job.view.through(self._mapped), self._opened(), self._run)

    def _landed(self, batch: Batch, faces: int, covers: int = 0) -> bool:
        if not self._job.commit_grouping(batch.edit(), covers):
            return False
        compact(self._job, run=self._run)
        self._advance(faces)
        return True

    def _view(self) -> View:
        """Move on to the newest snapshot."""
        self._job.refresh()
        if self._job.commits_of_others != self._commits_of_others:
            self._searcher = None
        return self._job.view

    def _opened(self) -> Searcher:
        if self._searcher is None:
            self._searcher = upkeep_searcher(self._job.view, self._run)
            self._commits_of_others = self._job.commits_of_others
        return self._searcher

    def _let_go(self) -> None:
        """Free the memory and the disk that batches have used, as before a build."""
        self._searcher, self._mapped = None, MappedFiles(self._job.objects, self._job.id)

    def _index_if_quicker(self, new_faces: int) -> None:
        head = self._view().snapshot
        if head.faces >= EXACT_BELOW and new_faces * head.tail > _MOST_EXACT_PAIRS:
            self._let_go()
            build_release(self._job, self._run)


def faces_at_once(snapshot: Snapshot) -> int:
    return min(_MOST_FACES_AT_ONCE, _VALUES_AT_ONCE // snapshot.recipe.dimension)


def next_serials(snapshot: Snapshot, since: int, until: int) -> range:
    """The next range of serials that holds a batch of faces. It is empty when no face is left before `until`."""
    files = snapshot.table("faces", range(since, until))
    if not files or since >= until:
        return range(0)
    start = max(since, min(file.serials.start for file in files))
    # Other rows take serials too, so a file is taken to hold its faces evenly over its range.
    firsts, stops, rows = np.array([(file.serials.start, file.serials.stop, file.rows) for file in files]).T

    def faces_below(stop: int) -> int:
        return int((np.clip(stop, firsts, stops) - np.clip(start, firsts, stops)) / (stops - firsts) @ rows)

    ends = range(start + 1, until)
    return range(start, ends.start + bisect_left(ends, faces_at_once(snapshot), key=faces_below))


def searchable_among(faces: pa.Table, snapshot: Snapshot) -> tuple[pa.Table, Floats]:
    """The rows that are neither rejected nor copies, and their vectors."""
    faces = kept(faces, nulls(faces, "rejected") & nulls(faces, "copy_of"))
    return faces.drop_columns("embedding"), vectors_of(faces, snapshot.recipe.dimension)


def _faces_of(people: range, view: View) -> list[str]:
    return list(_rosters(people, view)["face_id"].to_pylist())


def _lone_faces(people: range, view: View) -> tuple[list[str], int]:
    """The faces of the people in this range who have only one, and the number of faces in the range."""
    rosters = _rosters(people, view)
    _, rows, sizes = np.unique(ints(rosters, "key"), return_index=True, return_counts=True)
    return rosters["face_id"].take(rows[sizes == 1]).to_pylist(), len(rosters)


def _rosters(people: range, view: View) -> pa.Table:
    files = view.snapshot.table("rosters")
    return view.between(files, people, ["face_id"]) if files else MEMBERS.empty_table()
