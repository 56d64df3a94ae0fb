"""Photos that are gone from their source: out of answers at once, and recoverable for a while."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime, timedelta
from functools import partial

import numpy as np

from index.parallel import in_parts
from index.search.matching import Matcher
from index.store.draft import Draft
from index.store.job import Job
from index.store.keys import keys_of
from index.store.parquet import ints
from index.store.pending import Pending
from index.store.records import PhotoRecord
from index.store.segments import Edit
from index.store.sources import Source
from index.store.view import View
from index.upkeep.inheritance import inherit

_AT_ONCE = 10_000  # photos in one commit
_SUSPECT_SHARE, _SUSPECT_COUNT = 0.2, 20


def doubt_about(pending: Pending, missing: int, known: int) -> str | None:
    """Why a full listing that lacks these photos is more likely wrong than they are gone."""
    if pending.skipped["unreadable_folder"]:
        return "some folders could not be listed"
    if not pending.seen:
        return "the listing is empty"
    if missing > max(_SUSPECT_COUNT, _SUSPECT_SHARE * known):
        return f"that is over a fifth of the {known:,} known"
    return None


def remove_deleted(job: Job, source: Source, photos: Iterable[str]) -> int:
    """Set aside those of these photos that the source, asked again, says it has not got."""
    return sum(job.apply(partial(_removal, source, part)) for part in in_parts(photos, _AT_ONCE))


def set_aside(draft: Draft, record: PhotoRecord) -> None:
    draft.drop(record)
    if record.faces:
        faces = [{**face, "copy_of": None, "copies": None} for face in record.faces]
        draft.put(PhotoRecord({**record.row, "deleted": datetime.now(UTC)}, faces))


def expire_deleted(job: Job, recovery: timedelta) -> int:
    """Forget the photos that have been gone for longer than `recovery`."""
    cutoff = datetime.now(UTC) - recovery

    def expiry(keys: list[int], view: View) -> tuple[Edit, int]:
        draft = Draft(view)
        expired = [record for record in draft.records(keys) if record.deleted and record.row["deleted"] <= cutoff]
        for record in expired:
            draft.drop(record)
        return draft.edit(), len(expired)

    job.refresh()
    latest = np.datetime64(cutoff.replace(tzinfo=None))
    due = (
        ints(rows, "key")[rows["deleted"].to_numpy() <= latest] for rows in job.view.scan("deleted_photos", ["deleted"])
    )
    keys = [key for part in due for key in part.tolist()]
    return sum(job.apply(partial(expiry, part)) for part in in_parts(keys, _AT_ONCE))


def _removal(source: Source, photos: list[str], view: View) -> tuple[Edit, int]:
    draft = Draft(view)
    gone = set(source.absent(photos))
    records = [each for each in draft.records(keys_of(gone)) if each.photo in gone and not each.deleted]
    twins = defaultdict(list)
    for twin in draft.with_content(record.row["content"] for record in records if record.faces):
        if not twin.deleted and twin.photo not in gone:
            twins[twin.row["content"]].append(twin)
    for record in records:
        for twin in twins[record.row["content"]]:
            inherit(twin, record, Matcher.of(view))
        set_aside(draft, record)
    return draft.edit(), len(records)
