"""What a gallery holds, read without touching any vector."""

import numpy as np

from index.matching.thresholds import threshold_for, true_match_rate
from index.tables.keys import BUCKET_SHIFT, KEY_SPACE, distinct
from index.tables.parquet import ints, live_rows, read_file
from index.tables.view import View
from schemas.summaries import Status
from schemas.tables import Link

_MOST_LINKS = 3_000_000  # that are read to count identities


def gallery_status(view: View, fpir: float) -> Status:
    """The gallery's counts, its index, and its threshold at this false positive identification rate."""
    snapshot, release = view.snapshot, view.snapshot.release
    threshold = threshold_for(snapshot, fpir, snapshot.faces)
    links = snapshot.rows("links")
    share = min(1, _MOST_LINKS / max(1, links))
    return Status(
        gallery=view.objects.uri,
        format=snapshot.format,
        commits=snapshot.version,
        model=snapshot.recipe.model.name if snapshot.recipe.model else None,
        dimension=snapshot.recipe.dimension,
        quality=snapshot.recipe.quality,
        photos=sum(snapshot.counted("photos").values()),
        photos_by_status=snapshot.counted("photos"),
        deleted_photos=snapshot.counts.get("deleted.photos", 0),
        faces=snapshot.faces + snapshot.copies,
        duplicate_faces=snapshot.copies,
        identities=_identities(view, share),
        identities_estimated=share < 1,
        unindexed_faces=sum(map(len, view.searchable(view.stretches(release.covers), []))),
        shards=len(release.shards),
        index=release.kind,
        recall=release.tuning.recall if release.tuning else None,
        match_recall=release.tuning.match_recall if release.tuning else None,
        fpir=fpir,
        true_match_rate=true_match_rate(snapshot, threshold.threshold),
        failures=snapshot.counted("failed"),
        rejections=snapshot.counted("rejected"),
        erasures_purged=snapshot.swept >= snapshot.erased,
        **threshold.model_dump(),
    )


def _identities(view: View, share: float) -> int:
    """Count the identities in a `share` of the key space, and scale the count up.

    Names are keyed by their hashes, so a share of the keys holds that share of the names.
    """
    last = int(share * KEY_SPACE) - 1
    found = []
    for file in view.snapshot.files_where(
        lambda each: each.table == "links" and each.buckets[0] <= last >> BUCKET_SHIFT
    ):
        for rows in read_file(view.objects, file, ["kind"], (np.array([0]), np.array([last]))):
            wanted = (ints(rows, "kind") == Link.IDENTITY) & (ints(rows, "key") <= last)
            found.append(distinct(ints(rows, "key")[wanted & live_rows(rows, view.dead)]))
    return round(len(distinct(*found)) / share)
