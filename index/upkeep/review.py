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

_COMPARED = 100  # faces of an identity that are compared; the rest are taken to be like them
_NEIGHBOURS = 8
_LISTS = 128  # few suffice: a pair of identities can be found from either side, and through any of its faces
# False match rates: the share of strangers who would pass each test.
_FITS_RATE = 0.01  # a face belongs with the other faces of its identity
_FOUND_RATE = 0.001  # a face matches anyone in the gallery
_SAME_RATE = 0.0001  # two given identities are the same person


@dataclass
class Review:
    """Reviews identities in batches, and gathers the misfit faces and the pairs that look like one person."""

    searcher: Searcher
    misfits: list[Misfit] = field(default_factory=list)
    pairs: dict[tuple[str, str], SamePerson] = field(default_factory=dict)
    doubted: list[int] = field(default_factory=list)  # serials that lead back to each finding

    def look_at(self, identities: Sequence[str]) -> None:
        """Review these identities, and add to the findings."""
        rows, vectors, groups = self._faces_of(identities)
        if not len(rows):
            return
        fit = np.ones(len(rows), np.float32)
        for members in groups.values():
            if len(members) > 1:
                fit[members] = fit_scores(vectors[members])
        unfit = np.flatnonzero(fit < self._threshold(_FITS_RATE, 1))
        typical = np.array([members[fit[members].argmax()] for members in groups.values()])
        asked = np.concatenate([unfit, typical])
        faces = rows.select(["serial", "face_id", "photo", "identity"]).take(asked).to_pylist()
        rivals = list(self._rivals(vectors[asked], [face["identity"] for face in faces], groups))

        # The unfit faces come first in `faces` and `rivals`, followed by the most typical face of each identity.
        for face, row, others in zip(faces, unfit, rivals, strict=False):
            self.doubted.append(face.pop("serial"))
            best_rival = next(iter(others), None)
            self.misfits.append(Misfit(**face, score=round(float(fit[row]), 3), suggested=best_rival))
        suspects: set[tuple[str, str]] = set()
        for name, others in zip(groups, rivals[len(unfit) :], strict=True):
            suspects.update((name, other) for other in others)
        _, rival_vectors, rival_groups = self._faces_of(list({other for _, other in suspects}))
        for name, other in sorted(suspects):
            if other not in rival_groups:
                continue
            ours = vectors[groups[name][:_COMPARED]]
            theirs = rival_vectors[rival_groups[other][:_COMPARED]]
            scores = ours @ theirs.T
            if np.median(scores - self.searcher.matcher.needed(ours, theirs, _SAME_RATE, 1)) >= 0:
                pair = min(name, other), max(name, other)
                self.pairs[pair] = SamePerson(identities=pair, score=round(float(np.median(scores)), 3))
                self.doubted.append(int(ints(rows, "serial")[groups[name][0]]))

    def _faces_of(self, identities: Sequence[str]) -> tuple[pa.Table, Floats, dict[str, Ints]]:
        """The identities' searchable faces, their vectors, and the row numbers of each identity.

        Unreadable faces are left out, since they are evidence neither for a label nor against it.
        """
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
        matching = Filter(least_score=self._threshold(_FOUND_RATE, self.searcher.snapshot.faces), most_lists=_LISTS)
        lengths = np.array([_neighbours_to_fetch(len(groups[name])) for name in own])
        rivals: list[dict[str, None]] = [{} for _ in own]
        own_penalties = self.searcher.matcher.readability.penalties(queries)
        for k in np.unique(lengths).tolist():
            asked = np.flatnonzero(lengths == k)
            found = self.searcher.nearest(queries[asked], k, matching)
            stored_penalties = np.append(found.penalties, np.float32(0))[found.ranking.rows]  # row -1 takes the 0
            penalties = own_penalties[asked, None] + stored_penalties
            close = found.ranking.scores >= raised(matching.least_score, penalties)
            names = found.faces["identity"].take(found.ranking.rows[close]).to_pylist()
            for query, name in zip(asked[np.nonzero(close)[0]], names, strict=True):
                if name not in (None, own[query]):
                    rivals[query][name] = None
        return iter(rivals)

    def _threshold(self, rate: float, faces: int) -> float:
        return self.searcher.matcher.threshold(rate, faces).threshold


def _neighbours_to_fetch(own_faces: int) -> int:
    """How many neighbours reach past an identity's own faces, which rank first.

    The count grows by doubling, so that identities of a similar size share one search.
    """
    least = own_faces + 4
    count = _NEIGHBOURS
    while count < least:
        count *= 2
    return count


def fit_scores(vectors: Floats) -> Floats:
    """Each face's median score against the other faces. Of two middle scores, the higher is taken."""
    scores = np.sort(vectors @ vectors[:_COMPARED].T, axis=1)
    middle: Floats = scores[:, (scores.shape[1] - 1) // 2]  # the last column is the face's score against itself
    return middle
