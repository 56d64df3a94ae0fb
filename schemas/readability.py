"""How well an embedder could read a face, told from the face's vector alone.

An embedder maps the faces that it cannot read to a few regions, in which strangers score as high as two photos of one
person do. Each face gets a penalty for its likeness to the nearest region, and two faces match only if their score
exceeds the threshold by both penalties. Penalties are on the scale of atanh(score).
"""

import io
from dataclasses import dataclass, fields
from typing import Self

import numpy as np

from schemas.arrays import Floats

# Two faces that both have the likeness r to a region score about r * r more than other strangers. Their scores also
# scatter more, and a region's centre is known only roughly. So each face answers for this many times that excess, where
# a half would only cancel it.
_WEIGHT = 2.5


@dataclass(frozen=True, eq=False)
class PoorRegions:
    """A face's likeness to each region is `vector @ weights.T - offsets`: near 0 if unrelated, and 1 at its centre."""

    weights: Floats  # (regions, dimension)
    offsets: Floats  # (regions,)
    stranger_score: float  # the usual cosine between two people
    usual: float  # a likeness up to this costs nothing
    limit: float  # a face with more is unreadable

    def likeness(self, vectors: Floats) -> Floats:
        """To the nearest region."""
        nearest: Floats = (vectors @ self.weights.T - self.offsets).max(axis=1, initial=-1)
        return nearest

    def penalties(self, vectors: Floats) -> Floats:
        """0 for an ordinary face, and infinite for an unreadable one."""
        likeness = self.likeness(vectors)
        excess = self._expected(np.maximum(likeness, self.usual)) - self._expected(np.float32(self.usual))
        return np.where(likeness > self.limit, np.inf, _WEIGHT * excess * (likeness > self.usual)).astype(np.float32)

    def _expected(self, likeness: Floats | np.float32) -> Floats:
        """The atanh of the score between two strangers who both have this likeness."""
        score = self.stranger_score + (1 - self.stranger_score) * np.clip(likeness, 0, 1) ** 2
        stretched: Floats = np.arctanh(np.minimum(score, 0.9999))
        return stretched


@dataclass(frozen=True, eq=False)
class Readability:
    """The regions found by spoiling sample faces for the pack, and those found among the gallery's own faces."""

    pack: PoorRegions | None = None
    gallery: PoorRegions | None = None

    def __bool__(self) -> bool:
        return bool(self.pack or self.gallery)

    def penalties(self, vectors: Floats) -> Floats:
        penalties = np.zeros(len(vectors), np.float32)
        for regions in filter(None, (self.pack, self.gallery)):
            np.maximum(penalties, regions.penalties(vectors), out=penalties)
        return penalties

    def to_bytes(self) -> bytes:
        parts = {source: regions for source, regions in vars(self).items() if regions}
        arrays = {f"{source}.{name}": value for source in parts for name, value in vars(parts[source]).items()}
        np.savez(file := io.BytesIO(), **arrays)
        return file.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        with np.load(io.BytesIO(data)) as arrays:
            sources = {name.partition(".")[0] for name in arrays}
            names = [field.name for field in fields(PoorRegions)]
            return cls(**{source: PoorRegions(*(arrays[f"{source}.{n}"][()] for n in names)) for source in sources})


NO_PENALTIES = Readability()


def likeness_to(centres: Floats, stranger_score: float) -> tuple[Floats, Floats]:
    """The weights and offsets for regions with these mean vectors.

    The likeness is a cosine from which the part that all faces share, `stranger_score`, has been taken out.
    """
    own_part = np.maximum((centres**2).sum(axis=1) - stranger_score, 1e-6)
    scales = np.sqrt(own_part * max(1 - stranger_score, 1e-6)).astype(np.float32)
    return centres / scales[:, None], np.float32(stranger_score) / scales
