"""Label review: faces that do not fit their identity, and identities that look like one person."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from index.matching.matcher import raised
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables.parquet import ints, kept, nulls, vectors_of
from schemas.arrays import Floats, Ints
from schemas.summaries import Misfit, SamePerson

_COMPARED = 100  # faces of an identity that stand for all of it
_NEIGHBOURS = 8
_LISTS = 128  # a pair can be found from either side, and through any of its faces
# The share of strangers who would pass each test: for one of an identity's faces; for anyone in the gallery;
# and for the same person as a given other identity.
_FITS, _FOUND, _SAME = 0.01, 0.001, 0.0001


@dataclass
class Review:
    """Takes identities a part at a time, and gathers what it finds."""

    searcher: Searcher
    misfits: list[Misfit] = field(default_factory=list)
    pairs: dict[tuple[str, str], SamePerson] = field(default_factory=dict)
    doubted: list[int] = field(default_factory=list)  # serials that lead back to each finding

    def look_at(self, identities: Sequence[str]) -> None:
        rows, vectors, groups = self._faces_of(identities)
        if not len(rows):
            return
        fit = np.ones(len(rows), np.float32)
        for members in groups.values():
            if len(members) > 1:
                fit[members] = fit_scores(vectors[members])
        unfit = np.flatnonzero(fit < self._threshold(_FITS, 1))
        typical = np.array([members[fit[members].argmax()] for members in groups.values()])
        asked = np.concatenate([unfit, typical])
        faces = rows.select(["serial", "face_id", "photo", "identity"]).take(asked).to_pylist()
        rivals = list(self._rivals(vectors[asked], [face["identity"] for face in faces], groups))

        for face, row, others in zip(faces, unfit, rivals, strict=False):
            self.doubted.append(face.pop("serial"))
            self.misfits.append(Misfit(**face, score=round(float(fit[row]), 3), suggested=next(iter(others), None)))
        suspects = {
            (name, other) for name, others in zip(groups, rivals[len(unfit) :], strict=True) for other in others
        }
        _, theirs, their_groups = self._faces_of(list({other for _, other in suspects}))
        for name, other in sorted(pair for pair in suspects if pair[1] in their_groups):
            a, b = vectors[groups[name][:_COMPARED]], theirs[their_groups[other][:_COMPARED]]
            score = np.median(a @ b.T)
            if np.median(a @ b.T - self.searcher.matcher.needed(a, b, _SAME, 1)) >= 0:
                pair = min(name, other), max(name, other)
                self.pairs[pair] = SamePerson(identities=pair, score=round(float(score), 3))
                self.doubted.append(int(ints(rows, "serial")[groups[name][0]]))

    def _faces_of(self, identities: Sequence[str]) -> tuple[pa.Table, Floats, dict[str, Ints]]:
        """Their searched faces, less the unreadable ones, which are evidence neither for a label nor against it."""
        rows = self.searcher.view.of_identities(identities, ["face_id", "photo", "rejected", "copy_of", "embedding"])
        rows = kept(rows, nulls(rows, "rejected") & nulls(rows, "copy_of"))
        vectors = vectors_of(rows, self.searcher.snapshot.recipe.dimension)
        readable = np.isfinite(self.searcher.matcher.readability.penalties(vectors))
        rows, vectors = kept(rows, readable), vectors[readable]
        groups: dict[str, list[int]] = {}
        for row, name in enumerate(rows["identity"].to_pylist()):
            groups.setdefault(name, []).append(row)
        return rows, vectors, {name: np.array(members) for name, members in groups.items()}

    def _rivals(self, queries: Floats, own: list[str], groups: dict[str, Ints]) -> Iterator[dict[str, None]]:
        """For each query, the other identities that it matches, best first."""
        matching = Filter(least_score=self._threshold(_FOUND, self.searcher.snapshot.faces), most_lists=_LISTS)
        # A person's own faces come first, so those who have many need a longer list.
        lengths = np.array([_NEIGHBOURS << ((len(groups[name]) + 3) // _NEIGHBOURS).bit_length() for name in own])
        rivals: list[dict[str, None]] = [{} for _ in own]
        own_penalties = self.searcher.matcher.readability.penalties(queries)
        for k in np.unique(lengths).tolist():
            asked = np.flatnonzero(lengths == k)
            found = self.searcher.nearest(queries[asked], k, matching)
            penalties = own_penalties[asked, None] + np.append(found.penalties, np.float32(0))[found.ranking.rows]
            close = found.ranking.scores >= raised(matching.least_score, penalties)
            names = found.faces["identity"].take(found.ranking.rows[close]).to_pylist()
            for query, name in zip(asked[np.nonzero(close)[0]], names, strict=True):
                if name not in (None, own[query]):
                    rivals[query][name] = None
        return iter(rivals)

    def _threshold(self, rate: float, faces: int) -> float:
        return self.searcher.matcher.threshold(rate, faces).threshold


def fit_scores(vectors: Floats) -> Floats:
    """Each face's median score against the others, taking the higher of two middle ones."""
    scores = np.sort(vectors @ vectors[:_COMPARED].T, axis=1)
    middle: Floats = scores[:, (scores.shape[1] - 1) // 2]  # the last is its score against itself
    return middle
