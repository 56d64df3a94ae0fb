"""Erasing the identities that have been neither enrolled, labelled nor matched for some time."""

from datetime import UTC, datetime, timedelta
from typing import NamedTuple

import numpy as np

from index.gallery.audit import AuditLog, matched_since
from index.gallery.erasure import Target, erase
from index.parallel import in_parts
from index.people.listing import described
from index.tables.job import Job
from index.tables.keys import among, distinct, keys_of
from index.tables.parquet import kept, nulls
from index.tables.view import View
from schemas.errors import UnconfirmedError
from schemas.summaries import CleanupSummary

_IDENTITIES_AT_ONCE = 1000
_SUSPECT_SHARE, _SUSPECT_COUNT = 0.2, 5  # exceeding both suggests a wrong clock or a lost audit log


class Unseen(NamedTuple):
    """The identities that have not been enrolled, labelled or matched since `cutoff`."""

    identities: list[str]
    others: int  # how many identities were seen
    cutoff: datetime


def erase_unseen(job: Job, unseen_for: timedelta, confirmed: bool, summary: CleanupSummary) -> None:
    """Erase the unseen identities, and add the outcome to the summary. Faces that are only grouped with them stay."""
    job.refresh()
    unseen = unseen_identities(job.view, unseen_for)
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


def unseen_identities(view: View, unseen_for: timedelta) -> Unseen:
    """Find the unseen identities. To save memory, recent face ids and identities are held only as hashes."""
    cutoff = datetime.now(UTC) - unseen_for
    since = np.datetime64(cutoff.replace(tzinfo=None))
    matched = distinct(*map(keys_of, matched_since(view.objects, cutoff)))
    seen = []
    for table in ("faces", "deleted_faces"):
        for rows in view.scan(table, ["identity", "face_id", "enrolled", "labelled"]):
            rows = kept(rows, ~nulls(rows, "identity"))
            recent = (rows["enrolled"].to_numpy() >= since) | (rows["labelled"].to_numpy() >= since)
            recent |= among(keys_of(rows["face_id"].to_pylist()), matched)
            seen.append(keys_of(rows["identity"].filter(recent).unique().to_pylist()))
    active = distinct(*seen)

    unseen: set[str] = set()
    for rows in view.scan("faces", ["identity"]):
        names = rows["identity"].drop_null().unique()
        unseen.update(names.filter(~among(keys_of(names.to_pylist()), active)).to_pylist())
    return Unseen(sorted(unseen), len(active), cutoff)
