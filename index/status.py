"""What a gallery holds, read without touching any vector."""

import numpy as np

from index.search.thresholds import threshold_for, true_match_rate
from index.store.parquet import ints
from index.store.view import View
from schemas.results import Status
from schemas.tables import Link


def gallery_status(view: View, fpir: float) -> Status:
    snapshot, release = view.snapshot, view.snapshot.release
    threshold = threshold_for(snapshot, fpir, snapshot.faces)
    copies = snapshot.counts.get("faces.copies", 0)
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
        faces=snapshot.faces + copies,
        duplicate_faces=copies,
        identities=_identities(view),
        unindexed_faces=sum(map(len, view.searchable(view.stretches(release.covers), []))),
        shards=len(release.shards),
        index=release.kind,
        recall=release.tuning.recall if release.tuning else None,
        true_match_rate=true_match_rate(snapshot, threshold.threshold),
        failures=snapshot.counted("failed"),
        rejections=snapshot.counted("rejected"),
        erasures_purged=snapshot.swept >= snapshot.erased,
        **threshold.model_dump(),
    )


def _identities(view: View) -> int:
    def distinct(ordered: np.ndarray) -> np.ndarray:
        return ordered.compress(np.diff(ordered, prepend=-1) != 0)

    parts = (ints(rows, "key")[ints(rows, "kind") == Link.IDENTITY] for rows in view.scan("links", ["kind"]))
    return len(distinct(np.sort(np.concatenate([np.empty(0, np.int64), *map(distinct, parts)]))))
