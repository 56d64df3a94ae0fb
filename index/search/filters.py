"""Narrowing a search: to some identities, to the photos under some prefixes, or to close faces."""

import math
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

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
                under |= pc.starts_with(faces["photo"], prefix).to_numpy()
                under[pc.list_parent_indices(faces["copies"]).filter(pc.starts_with(copies, prefix)).to_numpy()] = True
            passed &= under
        return passed

    def shown(self, hit: Hit) -> Hit:
        """A face that passed only for one of its copies changes places with that copy."""
        if hit.photo.startswith(self.prefixes) or not hit.copies:
            return hit
        inside = next(copy for copy in hit.copies if copy.photo.startswith(self.prefixes))
        others = [Copy(face_id=hit.face_id, photo=hit.photo, box=hit.box), *(c for c in hit.copies if c is not inside)]
        return hit.model_copy(update={**dict(inside), "copies": others})


EVERYTHING = Filter()
