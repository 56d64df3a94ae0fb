"""Following up the leads that grouping has left, and the labels that are new since the last cleanup."""

from collections.abc import Iterable, Iterator
from functools import partial

import numpy as np
import pyarrow as pa

from index.matching.matcher import Matcher
from index.parallel import MapFunction, in_parts, in_parts_of
from index.people.grouping import COLUMNS, faces_at_once, next_serials, searchable_among
from index.people.neighbours import leads_among, neighbours_of, scanning
from index.search.scatter import upkeep_searcher
from index.tables.job import Job
from index.tables.keys import among
from index.tables.parquet import ints, kept
from index.tables.segments import Edit
from index.tables.view import Stretch, View, holding
from index.upkeep.duplicates import SamePicture, fold, in_series
from index.upkeep.review import Review
from index.upkeep.suggestions import likely_merges
from schemas.log import Change, Examined, Snapshot
from schemas.summaries import CleanupSummary, LikelyMerge, Misfit, SamePerson
from schemas.tables import LEADS, Lead

_MOST_FACES = 4_000_000  # in one run
_IDENTITIES_AT_ONCE = 200_000  # whose faces are counted
_PAIRS_AT_ONCE, _MOST_PAIRS = 20_000, 500_000
_MOST_DOUBTED = 10_000


def examine(job: Job, run: MapFunction, same_picture: SamePicture, summary: CleanupSummary) -> None:
    """Fold copies, suggest merges, and review the new faces' identities and those that were in doubt before."""
    job.refresh()
    view, before = job.view, job.view.snapshot.examined
    identities = dict.fromkeys(_doubted_identities(view))
    until, examined = before.covers, 0
    while examined < _MOST_FACES and (serials := next_serials(view.snapshot, until, view.snapshot.next_serial)):
        faces = view.faces_from(serials, ["identity", "rejected", "copy_of"])
        faces = faces.filter(faces["rejected"].is_null().to_numpy() & faces["copy_of"].is_null().to_numpy())
        identities.update(dict.fromkeys(faces["identity"].drop_null().to_pylist()))
        until, examined = serials.stop, examined + len(faces)
    summary.faces_examined += examined
    summary.all_examined = not view.snapshot.rows_since(until)
    if _store_missing_leads(job, run, max(before.covers, view.snapshot.grouped.covers), until):
        job.refresh()
        view = job.view

    copies, rivals, merges, confirmed = _leads(view)
    review = _reviewed(view, identities, rivals, confirmed)
    summary.misfit_faces, summary.same_person = review.findings()
    summary.likely_merges, open_merges = likely_merges(view, merges)
    for pairs in _in_commits(in_series(copies)):
        summary.duplicates_folded += job.apply(partial(fold, pairs, same_picture))

    after = Examined(covers=until, doubted=tuple(sorted(set(review.doubted[:_MOST_DOUBTED]))))

    def advance(head: Snapshot) -> Change | None:
        if head.examined != before:
            return None  # another cleanup got there first and stored its own findings, so no face is skipped
        return Change(examined=after)

    if after != before:
        job.publish(advance)
    # A lead that gave a finding stays, so that the finding is repeated until a user has settled it.
    spent = [copies, kept(merges, ~open_merges)]
    if until >= view.snapshot.grouped.covers or summary.all_examined:
        spent.append(kept(rivals, ~review.used_leads))
    if sum(map(len, spent)):
        job.apply(partial(_without, pa.concat_tables(spent)))


def open_findings(view: View) -> tuple[list[LikelyMerge], list[Misfit], list[SamePerson]]:
    """What grouping and the last cleanup have left for a user to settle, less what has been settled since."""
    _, rivals, merges, confirmed = _leads(view)
    review = _reviewed(view, set(_doubted_identities(view)), rivals, confirmed)
    return likely_merges(view, merges)[0], *review.findings()


def _leads(view: View) -> list[pa.Table]:
    """The leads of each kind."""
    leads = pa.concat_tables([LEADS.empty_table(), *view.scan("leads", LEADS.names)])
    return [kept(leads, ints(leads, "kind") == kind) for kind in Lead]


def _reviewed(view: View, identities: Iterable[str], rivals: pa.Table, confirmed: pa.Table) -> Review:
    review = Review(view, Matcher.of(view), rivals, confirmed)
    for names in in_parts(identities, _IDENTITIES_AT_ONCE):
        for part in in_parts_of(names, view.link_counts(names), faces_at_once(view.snapshot) // 2):
            review.look_at(part)
    return review


def _store_missing_leads(job: Job, run: MapFunction, since: int, until: int) -> bool:
    """Find the neighbours of the faces that grouping has not seen, as when it is off. False if there are none."""
    view, found = job.view, [LEADS.empty_table()]
    if not next_serials(view.snapshot, since, until):
        return False
    searcher, close = upkeep_searcher(view, run), scanning(view.snapshot, view.snapshot.rows_since(since))
    while serials := next_serials(view.snapshot, since, until):
        faces, vectors = searchable_among(view.faces_from(serials, COLUMNS), view.snapshot)
        if len(faces):
            found.append(leads_among(view.snapshot, faces, neighbours_of(searcher, faces, vectors, close)))
        since = serials.stop
    job.apply(lambda _: (Edit({"leads": pa.concat_tables(found)}), None))
    return True


def _without(leads: pa.Table, view: View) -> tuple[Edit, None]:
    """Remove those of the leads that no other cleanup has removed."""
    return Edit(removed={"leads": view.at("leads", ints(leads, "key"), ints(leads, "serial"), [])}), None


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


def _doubted_identities(view: View) -> Iterator[str]:
    """The present identities of the faces that the last review had doubts about."""
    doubted = np.array(view.snapshot.examined.doubted, np.int64)
    stretches = [Stretch(file, range(file.rows), 0) for file in holding(view.snapshot.table("faces"), doubted)]
    for rows in view.searchable(stretches, ["identity"]):
        yield from rows["identity"].filter(among(ints(rows, "serial"), doubted)).to_pylist()
