"""Narrowing a search: to some identities, to the photos under some prefixes, or to close faces."""

import math
import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from index.store.text import composed
from schemas.arrays import Mask
from schemas.results import Copy, Hit


@dataclass(frozen=True)
class Filter:
    identities: tuple[str, ...] = ()
    prefixes: tuple[str, ...] = ()
    exhaustive: bool = False  # compare with every face, for when none may be missed
    least_score: float = -math.inf  # with this, there may be fewer than k hits
    most_lists: float = math.inf  # for upkeep, which searches for every face and must not cost the gallery's square

    def mask(self, faces: pa.Table) -> Mask | None:
        """Which faces pass, or None if this filter lets everything through."""
        if not self.identities and not self.prefixes:
            return None
        import pyarrow.compute as pc

        passed = np.ones(len(faces), bool)
        if self.identities:
            passed &= pc.is_in(faces["identity"], pa.array(self.identities)).to_numpy()
        if self.prefixes:
            under = np.zeros(len(faces), bool)
            copies = pc.struct_field(pc.list_flatten(faces["copies"]), "photo")
            for prefix in self.prefixes:
                under |= _starting_with(faces["photo"], prefix)
                under[pc.list_parent_indices(faces["copies"]).filter(_starting_with(copies, prefix)).to_numpy()] = True
            passed &= under
        return passed

    def shown(self, hit: Hit) -> Hit:
        """A face that passed only for one of its copies changes places with that copy."""
        prefixes = tuple(map(composed, self.prefixes))
        if composed(hit.photo).startswith(prefixes) or not hit.copies:
            return hit
        inside = next(copy for copy in hit.copies if composed(copy.photo).startswith(prefixes))
        others = [Copy(face_id=hit.face_id, photo=hit.photo, box=hit.box), *(c for c in hit.copies if c is not inside)]
        return hit.model_copy(update={**dict(inside), "copies": others})


EVERYTHING = Filter()


def _starting_with(paths: pa.ChunkedArray, prefix: str) -> Mask:
    """Composed and decomposed accents count as the same."""
    import pyarrow.compute as pc

    # Normalising is slow, so it is done only for the paths that share the part of the prefix that has no accent.
    prefix = composed(prefix)
    plain = re.split(r"[^\x00-\x7f]", prefix)[0]
    passed: Mask = pc.starts_with(paths, plain).to_numpy()
    if prefix != plain or not prefix.endswith("/"):
        passed[passed] = pc.starts_with(pc.utf8_normalize(paths.filter(passed), "NFC"), prefix).to_numpy()
    return passed
