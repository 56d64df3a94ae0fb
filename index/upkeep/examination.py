"""Following up the leads that grouping has left, and the labels that are new since the last cleanup."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from index.matching.matcher import Matcher
from index.parallel import MapFunction, in_parts, in_parts_of
from index.people.grouping import COLUMNS, next_serials, searchable_among
from index.people.neighbours import leads_among, lists_to_scan, neighbours_of, scanning
from index.search.upkeep import upkeep_searcher
from index.tables.compaction import rewritten, swap
from index.tables.job import Job
from index.tables.keys import among, distinct
from index.tables.parquet import ints, kept
from index.tables.segments import Edit, Segment, write_segment
from index.tables.view import Stretch, View
from index.upkeep.duplicates import SamePicture, fold, in_series, worth_comparing
from index.upkeep.review import Doubts, Review
from index.upkeep.suggestions import MOST_LOOKED_AT, likely_merges
from schemas.arrays import Mask
from schemas.log import Change, Examined, TableFile
from schemas.snapshot import Snapshot
from schemas.summaries import CleanupSummary, LikelyMerge, Misfit, SamePerson
from schemas.tables import LEADS, Lead

_RANGES_A_ROUND = 1024  # of new faces. Each round is committed, so a cleanup that is killed goes on from there
_LEADS_AT_ONCE = 1 << 17
_PAIRS_AT_ONCE, _MOST_PAIRS = 4096, 500_000
_FOLDS_A_COMMIT = 64
_MOST_DOUBTED = 10_000


def examine(job: Job, run: MapFunction, same_picture: SamePicture, summary: CleanupSummary) -> None:
    """Fold copies, suggest merges, and review the new faces' identities and those that were in doubt before."""
    job.refresh()
    start, doubts = job.view.snapshot, Doubts()
    doubted, examined = _doubted_identities(job.view), start.examined
    for ranges in list(in_parts(_ranges(start, examined.covers, start.next_serial), _RANGES_A_ROUND)) or [[]]:
        until = ranges[-1].stop if ranges else examined.covers
        _store_missing_leads(job, run, max(examined.covers, start.grouped.covers), until)
        view = job.view
        rivals, confirmed, merges = _open_leads(view)
        review = Review(view.for_tasks(), Matcher.of(view), rivals, confirmed)
        for found, faces in run(partial(review.of_faces, until), ranges):
            doubts.add(found)
            summary.faces_examined += faces
        doubts.add(review.of(doubted))
        doubted = []
        after = Examined(covers=until, doubted=tuple(sorted(set(doubts.serials[:_MOST_DOUBTED]))))
        if after != examined:
            job.publish(partial(_advanced, examined, after))
        examined = after
    summary.misfit_faces, summary.same_person = doubts.findings()
    summary.likely_merges, open_merges = likely_merges(view, merges)

    # A lead that gave a finding stays, so that the finding is repeated until a user has settled it.
    staying = distinct(ints(merges, "serial")[open_merges], np.array(list(doubts.leads), np.int64))
    rivals_reviewed = until >= view.snapshot.grouped.covers or not view.snapshot.rows_since(until)
    spent_kinds = [Lead.COPY, Lead.MERGE, *([Lead.RIVAL] if rivals_reviewed else [])]

    def is_spent(leads: pa.Table) -> Mask:
        serials = ints(leads, "serial")
        was_seen = serials < view.snapshot.next_serial
        return was_seen & np.isin(ints(leads, "kind"), spent_kinds) & ~among(serials, staying)

    done: set[TableFile] = set()
    while files := _next_lead_files(job, view.snapshot.next_serial, done):
        leads = pa.concat_tables(job.view.rows_of((Stretch(file, range(file.rows), 0) for file in files), LEADS.names))
        spent = kept(leads, is_spent(leads))
        done.update(files)
        if not len(spent):
            continue
        # Nearly all leads are spent, so rewriting their files costs less than tombstones would.
        without_spent = View(job.objects, job.head, distinct(job.view.dead, ints(spent, "serial")))
        left = rewritten(without_spent, job.id, files)
        pairs = worth_comparing(job.view, kept(spent, ints(spent, "kind") == Lead.COPY), run)
        for some in in_parts(_in_commits(in_series(pairs)), _FOLDS_A_COMMIT):
            summary.duplicates_folded += _fold(job, run, same_picture, some)
        swap(job, files, left)
        done.update(left)


def open_findings(view: View) -> tuple[list[LikelyMerge], list[Misfit], list[SamePerson]]:
    """What grouping and the last cleanup have left for a user to settle, less what has been settled since."""
    rivals, confirmed, merges = _open_leads(view)
    doubts = Review(view, Matcher.of(view), rivals, confirmed).of(_doubted_identities(view))
    return likely_merges(view, merges)[0], *doubts.findings()


def _advanced(before: Examined, after: Examined, head: Snapshot) -> Change | None:
    """None if another cleanup got there first. That one has stored its own findings, so no face is skipped."""
    return Change(examined=after) if head.examined == before else None


def _ranges(snapshot: Snapshot, since: int, until: int) -> Iterator[range]:
    """Ranges of serials that each hold a batch of faces."""
    while serials := next_serials(snapshot, since, until):
        yield serials
        since = serials.stop


def _next_lead_files(job: Job, until: int, done: set[TableFile]) -> list[TableFile]:
    """The files with the next round of the leads below serial `until`, the oldest first."""
    job.refresh()
    files = sorted(
        set(job.head.table("leads", range(until))) - done, key=lambda file: (file.serials.start, file.buckets)
    )
    return next(in_parts_of(files, (file.rows for file in files), _LEADS_AT_ONCE), [])


def _open_leads(view: View) -> tuple[pa.Table, pa.Table, pa.Table]:
    """The rivals, the confirmed labels, and the likeliest merges."""
    rivals, confirmed, merges = ([LEADS.empty_table()] for _ in range(3))
    for leads in view.scan("leads", LEADS.names):
        for kind, parts in ((Lead.RIVAL, rivals), (Lead.CONFIRMED, confirmed), (Lead.MERGE, merges)):
            parts.append(kept(leads, ints(leads, "kind") == kind))
        merges = [pa.concat_tables(merges).sort_by([("score", "descending")])[:MOST_LOOKED_AT]]
    return pa.concat_tables(rivals), pa.concat_tables(confirmed), merges[0]


def _store_missing_leads(job: Job, run: MapFunction, since: int, until: int) -> None:
    """Find the neighbours of the faces that grouping has not seen, as when it is off."""
    view = job.view
    if ranges := list(_ranges(view.snapshot, since, until)):
        searcher = upkeep_searcher(view, run)
        close = scanning(view.snapshot, lists_to_scan(view.snapshot, view.snapshot.rows_since(since)))
        for serials in ranges:
            faces, vectors = searchable_among(view.faces_from(serials, COLUMNS), view.snapshot)
            if len(faces):
                leads = leads_among(view.snapshot, faces, neighbours_of(searcher, faces, vectors, close))
                job.commit([write_segment(job.objects, job.id, Edit({"leads": leads}))])
        job.refresh()


def _fold(job: Job, run: MapFunction, same_picture: SamePicture, parts: list[pa.Table]) -> int:
    """Fold the parts side by side, and then again one by one those that conflicted. Counts the new copies."""
    job.refresh()
    segments, counts = zip(*run(partial(_folded, job.view, job.id, same_picture), parts), strict=True)
    return sum(
        count if landed else job.apply(partial(fold, pairs, same_picture))
        for pairs, count, landed in zip(parts, counts, job.commit(segments), strict=True)
    )


def _folded(view: View, job: str, same_picture: SamePicture, pairs: pa.Table) -> tuple[Segment, int]:
    view.require_lease(job)
    edit, count = fold(pairs, same_picture, view)
    return write_segment(view.objects, job, edit), count


def _in_commits(pairs: pa.Table) -> Iterator[pa.Table]:
    """Split the pairs into parts of one commit each.

    A series stays in one part unless it is huge, since each commit that adds to a group reads all of that group.
    """
    series, start = ints(pairs, "series"), 0
    while start < len(pairs):
        last = series[min(len(pairs), start + _PAIRS_AT_ONCE) - 1]
        stop = min(int(np.searchsorted(series, last, "right")), start + _MOST_PAIRS)
        yield pairs.take(np.arange(start, stop))  # a slice would be pickled with all the pairs
        start = stop


def _doubted_identities(view: View) -> list[str]:
    """The present identities of the faces that the last review had doubts about."""
    doubted, names = np.array(view.snapshot.examined.doubted, np.int64), set()
    stretches = [Stretch(file, range(file.rows), 0) for file in view.holding("faces", doubted)]
    for rows in view.searchable(stretches, ["identity"]):
        names.update(rows["identity"].filter(among(ints(rows, "serial"), doubted)).drop_null().to_pylist())
    return sorted(names)
