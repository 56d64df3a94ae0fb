"""Photos that are gone from their source: out of answers at once, and recoverable for a while."""

from collections import defaultdict
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.gallery.inheritance import inherit
from index.matching.matcher import Matcher
from index.parallel import in_parts
from index.sources.pending import Missing
from index.sources.source import Source
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.parquet import ints
from index.tables.records import PhotoRecord
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Mask

_AT_ONCE = 10_000  # photos in one commit
_SUSPECT_SHARE, _SUSPECT_COUNT = 0.2, 20
_EVENTS_TOGETHER = timedelta(hours=1)


class Removal(NamedTuple):
    """What became of the photos that a source lacks."""

    deleted: int = 0
    moved: int = 0  # of the deleted photos, those whose bytes the source has under another name
    withheld: str | None = None  # why some were kept


def remove_missing(job: Job, source: Source, missing: Missing, by_events: bool, allowed: bool) -> Removal:
    """Set aside the photos that the source lacks, unless that is more likely a mistake, such as an unmounted disk."""

    def remove(only_moved: bool) -> tuple[int, int]:
        parts = in_parts(missing.photos(), _AT_ONCE)
        counts = [job.apply(partial(_removal, source, part, only_moved)) for part in parts]
        return sum(deleted for deleted, _ in counts), sum(moved for _, moved in counts)

    def doubt(count: int) -> str | None:
        """Why removing this many photos looks like a mistake, or None if it does not."""
        if allowed or not count:
            return None
        if source.is_empty():
            return "the listing is empty"
        if by_events:
            return _doubt_about_events(job.view, source, count)
        if _is_suspect(count, missing.known):
            return f"that is over a fifth of the {missing.known:,} known"
        return None

    moved = 0
    if doubt(missing.size):
        _, moved = remove(only_moved=True)  # moves lose nothing, however many there are
    reasons = []
    if reason := doubt(missing.size - moved):
        reasons.append(f"The source lacks {missing.size - moved:,} photo(s), and {reason}.")
    deleted, also_moved = (0, 0) if reason else remove(only_moved=False)
    if missing.unlisted:
        reasons.append(f"{missing.unlisted:,} photo(s) lie in folders that could not be listed.")
    return Removal(moved + deleted, moved + also_moved, " ".join(reasons) or None)


def _is_suspect(missing: int, known: int) -> bool:
    return missing > max(_SUSPECT_COUNT, _SUSPECT_SHARE * known)


def _doubt_about_events(view: View, source: Source, count: int) -> str | None:
    """Why deleting `count` more photos looks like a mistake, or None if it does not.

    Events report one large deletion in many small batches, so the deletions of the last hour count together.
    """
    since = np.datetime64((datetime.now(UTC) - _EVENTS_TOGETHER).replace(tzinfo=None))
    recent = 0
    for rows in view.scan("deleted_photos", ["photo", "deleted"]):
        recent += int((_under(source, rows) & (rows["deleted"].to_numpy() >= since)).sum())
    known, parts = recent, view.scan("photos", ["photo"])
    while _is_suspect(count + recent, known):  # photos are counted only until the deletion is no longer suspect
        if (rows := next(parts, None)) is None:
            return f"with the {recent:,} of the last hour that is over a fifth of the {known:,} known"
        known += int(_under(source, rows).sum())
    return None


def _under(source: Source, rows: pa.Table) -> Mask:
    mask: Mask = pc.starts_with(rows["photo"], source.prefix).to_numpy()
    return mask


def set_aside(draft: Draft, record: PhotoRecord) -> None:
    """Delete a photo's record. If the photo has faces, a recoverable copy of the record is kept."""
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
    keys: list[int] = []
    for rows in job.view.scan("deleted_photos", ["deleted"]):
        is_due = rows["deleted"].to_numpy() <= latest
        keys += ints(rows, "key")[is_due].tolist()
    return sum(job.apply(partial(expiry, part)) for part in in_parts(keys, _AT_ONCE))


def _removal(source: Source, photos: list[str], only_moved: bool, view: View) -> tuple[Edit, tuple[int, int]]:
    """Ask the source again, and set aside the photos that it still lacks. Counts them, and the moved among them.

    A photo has moved if the source still has a twin: another photo with the same bytes.
    """
    draft = Draft(view)
    gone = set(source.absent(photos))
    records = [each for each in draft.records(keys_of(gone)) if each.photo in gone and not each.deleted]
    twins = defaultdict(list)
    for twin in draft.with_content(record.row["content"] for record in records if record.row["content"]):
        if not twin.deleted and twin.photo not in gone:
            twins[twin.row["content"]].append(twin)
    # A twin may be gone too, and wait in a later part.
    within = [twin for each in twins.values() for twin in each if twin.photo.startswith(source.prefix)]
    absent = set(source.absent([twin.photo for twin in within]))
    present = {twin.row["content"] for twin in within if twin.photo not in absent}
    moved = [record for record in records if record.row["content"] in present]
    records = moved if only_moved else records
    for record in records:
        for twin in twins[record.row["content"]]:
            inherit(twin, record, Matcher.of(view))
        set_aside(draft, record)
    return draft.edit(), (len(records), len(moved))
