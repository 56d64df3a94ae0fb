"""Narrowing a search to some identities or to the photos under a prefix."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from schemas.arrays import Mask


@dataclass(frozen=True)
class Filter:
    identities: tuple[str, ...] = ()
    prefix: str = ""

    def mask(self, faces: pa.Table) -> Mask | None:
        """Which faces pass, or None if this filter lets everything through."""
        if not self.identities and not self.prefix:
            return None
        import pyarrow.compute as pc

        passed = np.ones(len(faces), bool)
        if self.identities:
            passed &= pc.is_in(faces["identity"], pa.array(self.identities)).to_numpy()
        if self.prefix:
            passed &= pc.starts_with(faces["photo"], self.prefix).to_numpy()
        return passed


EVERYTHING = Filter()
