"""Label review: faces that do not fit their identity, and identities that look like one person."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from index.matching.matcher import Matcher
from index.people.roll import Roll
from index.tables.parquet import ints, kept, nulls, vectors_of
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.summaries import Misfit, SamePerson

_COMPARED = 100  # faces of an identity that are compared; the rest are taken to be like them
# False match rates: the share of strangers who would pass each test.
_FITS_RATE = 0.01  # a face belongs with the other faces of its identity
_SAME_RATE = 0.0001  # two given identities are the same person


class Review:
    """Reviews identities in batches, and gathers the misfit faces and the pairs that look like one person."""

    def __init__(self, view: View, matcher: Matcher, leads: pa.Table, confirmed: pa.Table) -> None:
        """`leads` has the pairs of faces that matched under two identities, and `confirmed` the labels to leave be."""
        self._view, self._matcher = view, matcher
        self._confirmed = np.array(confirmed["b"].to_pylist(), np.int64)
        self.misfits: list[Misfit] = []
        self.pairs: dict[tuple[str, str], SamePerson] = {}
        self.doubted: list[int] = []  # serials that lead back to each finding
        self.used_leads = np.zeros(len(leads), bool)
        # By face id and by identity: the other identities that it matches, best first, each with its best lead.
        self._rivals_of_face: dict[str, dict[str, int]] = defaultdict(dict)
        self._rivals_of_identity: dict[str, dict[str, int]] = defaultdict(dict)
        a, b = leads["a"].to_pylist(), leads["b"].to_pylist()
        identities = view.identities_of(a + b)
        for lead in np.argsort(-leads["score"].to_numpy(), kind="stable").tolist():
            for face, other in ((a[lead], b[lead]), (b[lead], a[lead])):
                own, rival = identities.get(face), identities.get(other)
                if own and rival and own != rival:
                    self._rivals_of_face[face].setdefault(rival, lead)
                    self._rivals_of_identity[own].setdefault(rival, lead)

    def look_at(self, identities: Sequence[str]) -> None:
        """Review these identities, and add to the findings."""
        rows, vectors, groups = self._faces_of(identities)
        fit = np.ones(len(rows), np.float32)
        for members in groups.values():
            if len(members) > 1:
                fit[members] = fit_scores(vectors[members])
        unfit = np.flatnonzero(
            (fit < self._matcher.threshold(_FITS_RATE, 1).threshold) & ~np.isin(ints(rows, "serial"), self._confirmed)
        )
        faces = rows.select(["serial", "face_id", "photo", "identity"]).take(unfit).to_pylist()
        for face, score in zip(faces, fit[unfit].tolist(), strict=True):
            its_rivals = self._rivals_of_face.get(face["face_id"], {})
            self.used_leads[list(its_rivals.values())] = True
            self.doubted.append(face.pop("serial"))
            self.misfits.append(Misfit(**face, score=round(score, 3), suggested=next(iter(its_rivals), None)))

        suspects = [(name, other) for name in groups for other in self._rivals_of_identity.get(name, ())]
        rivals, rival_vectors, rival_groups = self._faces_of(list({other for _, other in suspects}))
        for name, other in sorted(suspects):
            if other not in rival_groups:
                continue
            ours = vectors[groups[name][:_COMPARED]]
            theirs = rival_vectors[rival_groups[other][:_COMPARED]]
            scores = ours @ theirs.T
            if np.median(scores - self._matcher.needed(ours, theirs, _SAME_RATE, 1)) >= 0 and not self._told_apart(
                name, other
            ):
                pair = min(name, other), max(name, other)
                shown = {name: rows["face_id"][groups[name][0]], other: rivals["face_id"][rival_groups[other][0]]}
                ends = shown[pair[0]].as_py(), shown[pair[1]].as_py()
                self.pairs[pair] = SamePerson(identities=pair, faces=ends, score=round(float(np.median(scores)), 3))
                self.doubted.append(int(ints(rows, "serial")[groups[name][0]]))
                self.used_leads[self._rivals_of_identity[name][other]] = True

    def findings(self) -> tuple[list[Misfit], list[SamePerson]]:
        """The surest first."""
        misfits = sorted(self.misfits, key=lambda misfit: (misfit.suggested is None, misfit.score))
        return misfits, sorted(self.pairs.values(), key=lambda pair: -pair.score)

    def _told_apart(self, *names: str) -> bool:
        """Whether a user has said that a face of one of these identities is not the other."""
        roll = Roll(self._view)
        roll.load(names=names)
        people = {member.person for member in roll.live.values() if member.name in names}
        return any(member.person in people and people & set(member.apart or ()) for member in roll.live.values())

    def _faces_of(self, identities: Sequence[str]) -> tuple[pa.Table, Floats, dict[str, Ints]]:
        """The identities' searchable faces, their vectors, and the row numbers of each identity.

        Unreadable faces are left out, since they are evidence neither for a label nor against it.
        """
        rows = self._view.of_identities(identities, ["face_id", "photo", "rejected", "copy_of", "embedding"])
        rows = kept(rows, nulls(rows, "rejected") & nulls(rows, "copy_of"))
        vectors = vectors_of(rows, self._view.snapshot.recipe.dimension)
        readable = np.isfinite(self._matcher.readability.penalties(vectors))
        rows, vectors = kept(rows, readable), vectors[readable]
        groups: dict[str, list[int]] = {}
        for row, name in enumerate(rows["identity"].to_pylist()):
            groups.setdefault(name, []).append(row)
        return rows, vectors, {name: np.array(members) for name, members in groups.items()}


def fit_scores(vectors: Floats) -> Floats:
    """Each face's median score against the other faces. Of two middle scores, the higher is taken."""
    scores = np.sort(vectors @ vectors[:_COMPARED].T, axis=1)
    middle: Floats = scores[:, (scores.shape[1] - 1) // 2]  # the last column is the face's score against itself
    return middle
