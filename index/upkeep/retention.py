"""Erasing the identities that have been neither enrolled, labelled nor matched for some time."""

from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np

from index.gallery.audit import AuditLog, matched_since
from index.gallery.erasure import Target, erase
from index.parallel import MapFunction, in_parts
from index.people.listing import described
from index.tables.job import Job
from index.tables.keys import among, distinct, keys_of
from index.tables.parquet import kept, nulls
from index.tables.view import Stretch, View, in_tasks
from schemas.arrays import Ints
from schemas.errors import UnconfirmedError
from schemas.summaries import CleanupSummary

_IDENTITIES_AT_ONCE = 1000
_SUSPECT_SHARE, _SUSPECT_COUNT = 0.2, 5  # exceeding both suggests a wrong clock or a lost audit log


class Unseen(NamedTuple):
    """The identities that have not been enrolled, labelled or matched since `cutoff`."""

    identities: list[str]
    others: int  # how many identities were seen
    cutoff: datetime


def erase_unseen(job: Job, run: MapFunction, unseen_for: timedelta, confirmed: bool, summary: CleanupSummary) -> None:
    """Erase the unseen identities, and add the outcome to the summary. Faces that are only grouped with them stay."""
    job.refresh()
    unseen = unseen_identities(job.view, unseen_for, run)
    count = len(unseen.identities)
    if not confirmed and count > max(_SUSPECT_COUNT, _SUSPECT_SHARE * (count + unseen.others)):
        summary.retention_withheld = (
            f"{count:,} of {count + unseen.others:,} identities have not been seen since "
            f"{unseen.cutoff:%Y-%m-%d %H:%M} UTC. That is over a fifth, so none was erased."
        )
        return

    audit = AuditLog(job.objects)
    expendable = frozenset(unseen.identities)
    shared, people = 0, []
    waiting = list(in_parts(unseen.identities, _IDENTITIES_AT_ONCE))
    while waiting:
        names = waiting.pop()
        try:
            erased = erase(job, Target(names, confirmed=confirmed, expendable=expendable, unseen_since=unseen.cutoff))
        except UnconfirmedError:
            # An identity here shares a photo with an identity that was seen. Bisect to find it and erase the rest.
            if len(names) == 1:
                shared += 1
            else:
                middle = len(names) // 2
                waiting += [names[:middle], names[middle:]]
            continue
        audit.record("cleanup", "--unseen-for", (face["face_id"] for face in erased.faces))
        audit.flush()
        summary.identities_removed += len(expendable & {face["identity"] for face in erased.faces})
        people += [face["member"]["person"] for face in erased.faces if face.get("member")]
    kept_because = f"{shared:,} unseen identities were kept, since others who were seen have copies of their photos."
    summary.retention_withheld = kept_because if shared else None
    left = described(View(job.objects, job.head), np.array(people, np.int64))
    summary.people_left_unnamed += [person for person in left if not person.name]


def unseen_identities(view: View, unseen_for: timedelta, run: MapFunction = map) -> Unseen:
    """Find the unseen identities. To save memory, recent face ids and identities are held only as hashes."""
    cutoff, view = datetime.now(UTC) - unseen_for, view.for_tasks()
    matched = distinct(*map(keys_of, matched_since(view.objects, cutoff)))
    faces, deleted = in_tasks(view.stretches()), in_tasks(view.stretches(table="deleted_faces"))
    active = distinct(*run(partial(_seen, view, cutoff, matched), faces + deleted))
    unseen = set[str]().union(*run(partial(_others, view, active), faces))
    return Unseen(sorted(unseen), len(active), cutoff)


def _seen(view: View, cutoff: datetime, matched: Ints, stretches: list[Stretch]) -> Ints:
    """The hashes of the identities with a face here that was enrolled or labelled since `cutoff`, or matched."""
    since, seen = np.datetime64(cutoff.replace(tzinfo=None)), []
    for rows in view.rows_of(stretches, ["identity", "face_id", "enrolled", "labelled"]):
        rows = kept(rows, ~nulls(rows, "identity"))
        recent = (rows["enrolled"].to_numpy() >= since) | (rows["labelled"].to_numpy() >= since)
        recent |= among(keys_of(rows["face_id"].to_pylist()), matched)
        seen.append(keys_of(rows["identity"].filter(recent).unique().to_pylist()))
    return distinct(*seen)


def _others(view: View, active: Ints, stretches: list[Stretch]) -> set[str]:
    others: set[str] = set()
    for rows in view.rows_of(stretches, ["identity"]):
        names = rows["identity"].drop_null().unique()
        others.update(names.filter(~among(keys_of(names.to_pylist()), active)).to_pylist())
    return others
