"""Narrowing a search: to some identities, to the photos under some prefixes, or to close faces."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from index.tables.parquet import nulls
from index.tables.records import Row
from index.text import composed
from schemas.arrays import Mask
from schemas.results import MAX_COPIES


@dataclass(frozen=True)
class Filter:
    """Which faces a search may return, and how much of the index it scans."""

    identities: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    exhaustive: bool = False  # compare with every face, for when none may be missed
    least_score: float = -math.inf  # with this, there may be fewer than k hits
    most_lists: float = math.inf  # for upkeep, which searches for every face and must not take quadratic time
    thorough: bool = False  # scan every list, for measuring

    @property
    def narrows(self) -> bool:
        return bool(self.identities or self.prefixes)

    def mask(self, faces: pa.Table) -> Mask | None:
        """Which faces pass, or None if this filter lets everything through."""
        if not self.narrows:
            return None
        import pyarrow.compute as pc

        passed = np.ones(len(faces), bool)
        if self.identities:
            passed &= pc.is_in(faces["identity"], pa.array(self.identities)).to_numpy()
        if self.prefixes:
            under = under_any(faces["photo"], self.prefixes)
            copies = pc.struct_field(pc.list_flatten(faces["copies"]), "photo")
            under[pc.list_parent_indices(faces["copies"]).filter(under_any(copies, self.prefixes)).to_numpy()] = True
            passed &= under
        return passed

    def shown(self, faces: pa.Table) -> list[Row]:
        """The faces as hits show them: with a count of their copies, and no more than the first few."""
        if faces["copies"].null_count == len(faces):
            return list(faces.to_pylist())
        rows: list[Row] = faces.drop_columns("copies").to_pylist()
        for row in np.flatnonzero(~nulls(faces, "copies")):
            face, copies = rows[row], faces["copies"][row].values
            face["copy_count"] = len(copies)
            face["copies"] = copies[:MAX_COPIES].to_pylist()
            if self.prefixes and not composed(face["photo"]).startswith(tuple(map(composed, self.prefixes))):
                # The face passed the filter only through a copy, so that copy and the face change places.
                under_prefix = under_any(pa.chunked_array([copies.field("photo")]), self.prefixes)
                inside = copies[under_prefix.argmax()].as_py()
                face_as_copy = {name: face[name] for name in inside}
                others = [face_as_copy, *(other for other in face["copies"] if other != inside)]
                face.update(inside, copies=others[:MAX_COPIES])
        return rows


EVERYTHING = Filter()


def under_any(paths: pa.ChunkedArray, prefixes: Sequence[str]) -> Mask:
    """Which paths start with any of the prefixes."""
    under = np.zeros(len(paths), bool)
    for prefix in prefixes:
        under |= _starting_with(paths, prefix)
    return under


def _starting_with(paths: pa.ChunkedArray, prefix: str) -> Mask:
    """Which paths start with the prefix. Composed and decomposed accents count as the same."""
    import pyarrow.compute as pc

    # Normalising is slow, so it is done only for the paths that share the part of the prefix that has no accent.
    prefix = composed(prefix)
    plain = re.split(r"[^\x00-\x7f]", prefix)[0]
    passed: Mask = pc.starts_with(paths, plain).to_numpy()
    if prefix != plain or not prefix.endswith("/"):
        passed[passed] = pc.starts_with(pc.utf8_normalize(paths.filter(passed), "NFC"), prefix).to_numpy()
    return passed
