"""Looking at the faces that are new since the last cleanup, for doubtful labels and for copies."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from index.parallel import MapFunction, in_parts, in_parts_of
from index.search.scatter import upkeep_searcher
from index.tables.job import Job
from index.tables.keys import among
from index.tables.parquet import ints, kept
from index.tables.view import Stretch, View, holding
from index.upkeep.duplicates import SamePicture, fold, in_series, likely_copies
from index.upkeep.review import Review
from schemas.log import Change, Examined, Snapshot
from schemas.summaries import CleanupSummary

_MOST_SERIALS = 8_000_000  # in one run; a photo and each of its faces take one
_VALUES_AT_ONCE = 1 << 24  # of vectors
_IDENTITIES_AT_ONCE = 200_000  # whose faces are counted
_PAIRS_AT_ONCE, _MOST_PAIRS = 20_000, 500_000
_MOST_DOUBTED = 10_000


def examine(job: Job, run: MapFunction, same_picture: SamePicture, summary: CleanupSummary) -> None:
    """Fold the copies among the new faces, and review their identities and the identities that were in doubt before."""
    job.refresh()
    view, before = job.view, job.view.snapshot.examined
    until = min(view.snapshot.next_serial, before.covers + _MOST_SERIALS)
    identities = dict.fromkeys(_doubted_identities(view))
    if until == before.covers and not identities:
        return
    searcher, at_once = upkeep_searcher(view, run), _VALUES_AT_ONCE // view.snapshot.recipe.dimension
    found = []
    for faces in _new_faces(view, before.covers, until, at_once):
        summary.faces_examined += len(faces)
        identities.update(dict.fromkeys(faces["identity"].drop_null().to_pylist()))
        found.append(likely_copies(searcher, faces))

    review = Review(searcher)
    for names in in_parts(identities, _IDENTITIES_AT_ONCE):
        for part in in_parts_of(names, view.link_counts(names), at_once):
            review.look_at(part)
    summary.misfit_faces = sorted(review.misfits, key=lambda misfit: (misfit.suggested is None, misfit.score))
    summary.same_person = sorted(review.pairs.values(), key=lambda pair: -pair.score)
    summary.all_examined = until == view.snapshot.next_serial
    for pairs in _in_commits(in_series(found)):
        summary.duplicates_folded += job.apply(partial(fold, pairs, same_picture))

    examined = Examined(covers=until, doubted=tuple(sorted(set(review.doubted[:_MOST_DOUBTED]))))

    def advance(head: Snapshot) -> Change | None:
        if head.examined != before:
            return None  # another cleanup got there first and stored its own findings, so no face is skipped
        return Change(examined=examined)

    if examined != before:
        job.publish(advance)


def _in_commits(pairs: pa.Table) -> Iterator[pa.Table]:
    """Split the pairs into parts of one commit each.

    A series stays in one part unless it is huge, since each commit that adds to a group reads all of that group.
    """
    series, start = ints(pairs, "series"), 0
    while start < len(pairs):
        last = series[min(len(pairs), start + _PAIRS_AT_ONCE) - 1]
        stop = min(int(np.searchsorted(series, last, "right")), start + _MOST_PAIRS)
        yield pairs[start:stop]
        start = stop


def _new_faces(view: View, since: int, until: int, at_once: int) -> Iterator[pa.Table]:
    """The searchable faces with serials from `since` up to `until`, in tables of about `at_once` rows."""
    stretches = [stretch for stretch in view.stretches(since) if stretch.file.serials.start < until]
    held: list[pa.Table] = []
    for rows in view.searchable(stretches, ["face_id", "identity", "embedding"]):
        held.append(kept(rows, ints(rows, "serial") < until))
        if sum(map(len, held)) >= at_once:
            yield pa.concat_tables(held)
            held = []
    if sum(map(len, held)):
        yield pa.concat_tables(held)


def _doubted_identities(view: View) -> Iterator[str]:
    """The present identities of the faces that the last review had doubts about."""
    doubted = np.array(view.snapshot.examined.doubted, np.int64)
    stretches = [Stretch(file, range(file.rows), 0) for file in holding(view.snapshot.table("faces"), doubted)]
    for rows in view.searchable(stretches, ["identity"]):
        yield from rows["identity"].filter(among(ints(rows, "serial"), doubted)).to_pylist()
