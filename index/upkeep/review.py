"""Label review: faces that do not fit their identity, and identities that look like one person."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import compress

import numpy as np
import pyarrow as pa

from index.matching.matcher import Matcher
from index.parallel import in_parts_of
from index.people.grouping import faces_at_once
from index.people.roll import Roll
from index.tables.parquet import ints, kept, nulls, vectors_of
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.summaries import Misfit, SamePerson

_COMPARED = 100  # faces of an identity that are compared; the rest are taken to be like them
# False match rates: the share of strangers who would pass each test.
_FITS_RATE = 0.01  # a face belongs with the other faces of its identity
_SAME_RATE = 0.0001  # two given identities are the same person


@dataclass
class Doubts:
    """The misfit faces, and the pairs of identities that look like one person."""

    misfits: dict[str, Misfit] = field(default_factory=dict)  # by face id
    pairs: dict[tuple[str, str], SamePerson] = field(default_factory=dict)
    serials: list[int] = field(default_factory=list)  # of faces that lead back to each finding
    leads: set[int] = field(default_factory=set)  # the serials of the leads that they rest on

    def add(self, other: Doubts) -> None:
        self.misfits |= other.misfits
        self.pairs |= other.pairs
        self.serials += other.serials
        self.leads |= other.leads

    def findings(self) -> tuple[list[Misfit], list[SamePerson]]:
        """The surest first."""
        misfits = sorted(self.misfits.values(), key=lambda misfit: (misfit.suggested is None, misfit.score))
        return misfits, sorted(self.pairs.values(), key=lambda pair: -pair.score)


class Review:
    """Reviews identities. It does not change, so it can be sent to tasks."""

    def __init__(self, view: View, matcher: Matcher, leads: pa.Table, confirmed: pa.Table) -> None:
        """`leads` has the pairs of faces that matched under two identities, and `confirmed` the labels to leave be."""
        self._view, self._matcher = view, matcher
        self._confirmed = np.array(confirmed["b"].to_pylist(), np.int64)
        # By face id and by identity: the other identities that it matches, best first, each with its best lead.
        self._rivals_of_face: dict[str, dict[str, int]] = defaultdict(dict)
        self._rivals_of_identity: dict[str, dict[str, int]] = defaultdict(dict)
        a, b = leads["a"].to_pylist(), leads["b"].to_pylist()
        serials = leads["serial"].to_pylist()
        identities = view.identities_of(a + b)
        for lead in np.argsort(-leads["score"].to_numpy(), kind="stable").tolist():
            for face, other in ((a[lead], b[lead]), (b[lead], a[lead])):
                own, rival = identities.get(face), identities.get(other)
                if own and rival and own != rival:
                    self._rivals_of_face[face].setdefault(rival, serials[lead])
                    self._rivals_of_identity[own].setdefault(rival, serials[lead])

    def of_faces(self, until: int, serials: range) -> tuple[Doubts, int]:
        """Review the identities of the faces with these serials, and count the searchable faces among those.

        An identity with a later face below `until` is left to the range that has that face.
        """
        faces = self._view.faces_from(serials, ["identity", "rejected", "copy_of"])
        faces = kept(faces, nulls(faces, "rejected"))
        names = faces["identity"].drop_null().unique().to_pylist()
        last = self._view.last_serials(names, until)
        return self.of(list(compress(names, last < serials.stop))), faces["copy_of"].null_count

    def of(self, identities: Sequence[str]) -> Doubts:
        doubts, view = Doubts(), self._view
        for part in in_parts_of(identities, view.link_counts(identities), faces_at_once(view.snapshot) // 2):
            self._look_at(part, doubts)
        return doubts

    def _look_at(self, identities: Sequence[str], doubts: Doubts) -> None:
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
            doubts.leads.update(its_rivals.values())
            doubts.serials.append(face.pop("serial"))
            doubts.misfits[face["face_id"]] = Misfit(
                **face, score=round(score, 3), suggested=next(iter(its_rivals), None)
            )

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
                doubts.pairs[pair] = SamePerson(identities=pair, faces=ends, score=round(float(np.median(scores)), 3))
                doubts.serials.append(int(ints(rows, "serial")[groups[name][0]]))
                doubts.leads.add(self._rivals_of_identity[name][other])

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
