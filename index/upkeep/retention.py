"""Finding the identities that have been neither enrolled nor matched for some time."""

from datetime import UTC, datetime, timedelta

import numpy as np

from index.store.audit import matched_since
from index.store.keys import among, distinct, keys_of
from index.store.parquet import kept, nulls
from index.store.view import View


def unseen_identities(view: View, unseen_for: timedelta) -> list[str]:
    """Holds a hash for each recent face id and identity, and only the names that it returns."""
    cutoff = datetime.now(UTC) - unseen_for
    matched = distinct(*map(keys_of, matched_since(view.objects, cutoff)))
    seen = []
    for table in ("faces", "deleted_faces"):
        for rows in view.scan(table, ["identity", "face_id", "enrolled"]):
            rows = kept(rows, ~nulls(rows, "identity"))
            recent = rows["enrolled"].to_numpy() >= np.datetime64(cutoff.replace(tzinfo=None))
            recent |= among(keys_of(rows["face_id"].to_pylist()), matched)
            seen.append(keys_of(rows["identity"].filter(recent).unique().to_pylist()))
    active = distinct(*seen)
    unseen: set[str] = set()
    for rows in view.scan("faces", ["identity"]):
        names = rows["identity"].drop_null().unique()
        unseen.update(names.filter(~among(keys_of(names.to_pylist()), active)).to_pylist())
    return sorted(unseen)
