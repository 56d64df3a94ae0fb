"""The faces that show the same person as a probe, or as some stored faces: matches, and the groups behind them."""

import math
from collections import Counter
from collections.abc import Container, Sequence

import numpy as np

from index.people.bars import Bars, Groups
from index.people.batch import SAMPLE
from index.people.roll import Member, Roll
from index.search.fetching import stored_faces
from index.search.searcher import Searcher
from index.tables.parquet import kept, nulls, vectors_of
from schemas.arrays import Floats
from schemas.results import Hit

_MOST_PROBES = 32  # of a person's faces, that are searched for


def grouped_with(searcher: Searcher, probe: Floats, matches: Sequence[str]) -> tuple[list[Member], set[str]]:
    """The members of the matched groups that the probe would join, and of the people that those make up most of.

    Also returns the names of those people.

    One match is not enough: it may be a stranger's look-alike photo, or a photo that was filed under the wrong name.
    """
    roll = Roll(searcher.view)
    roll.load(faces=matches)
    matched = {roll.live[face].group for face in matches if face in roll.live}
    groups = [members for members in roll.groups() if members[0].group in matched]
    samples = [sorted(member.face_id for member in members)[:SAMPLE] for members in groups]
    faces, vectors = stored_faces(searcher, [face for sample in samples for face in sample])
    row_of = {face: row for row, face in enumerate(faces["face_id"].to_pylist())}
    bars, penalties = Bars(searcher.snapshot), searcher.matcher.readability.penalties

    def summed(vectors: Floats) -> Groups:
        values = len(vectors), (vectors.sum(axis=0) ** 2).sum(), penalties(vectors).sum()
        return Groups(*np.array(values, np.float32)[:, None])

    joined: list[Member] = []
    for members, sample in zip(groups, samples, strict=True):
        theirs = vectors[[row_of[face] for face in sample if face in row_of]]
        theirs = theirs[np.isfinite(penalties(theirs))]
        if (
            len(theirs)
            and bars.judge(summed(probe[None]), summed(theirs), theirs.sum(axis=0)[None] @ probe).margins[0] >= 0
        ):
            joined += members
    sizes, found = (Counter(member.person for member in each) for each in (roll.members, joined))
    whole = [member for member in roll.members if 2 * found[member.person] > sizes[member.person]]
    names = {member.name for member in whole if member.name and not (member.deleted or member.pending)}
    return list(dict.fromkeys([*joined, *whole])), names


def same_person_as(searcher: Searcher, people: Sequence[int], fpir: float) -> tuple[list[str], list[Hit]]:
    """The ids of a person's faces and of those that match them, and the searchable ones among both as hits.

    A match is left out if it is in a person of another name, or in a photo that shows this person already, or if a user
    has said that it is someone else.
    """
    roll = Roll(searcher.view)
    roll.load(people=people)
    own = [member.face_id for member in roll.members]
    names = {None, *(member.name for member in roll.members)}
    probes = probes_among(stored_faces(searcher, own)[1])
    rate = fpir / max(1, len(probes))
    photos = {face[:16] for face in own}
    matches = [hit for hit in searcher.matches(probes, rate) if {hit.identity, hit.person_name} <= names]
    matches = [hit for hit in matches if hit.face_id[:16] not in photos]
    roll.load(faces=[hit.face_id for hit in matches])
    opposed = {member.face_id for member in roll.live.values() if set(people) & set(member.apart or ())}
    faces = own + [hit.face_id for hit in matches if hit.face_id not in opposed]
    return faces, sorted(as_hits(searcher, faces, probes, fpir), key=lambda hit: -hit.score)


def deleted_hits(searcher: Searcher, probes: Floats, fpir: float, grouped: Container[str] = ()) -> list[Hit]:
    """The faces of deleted, still recoverable photos that match a probe or are among the `grouped` ids."""
    hits, shown = [], ["face_id", "photo", "identity", "box"]
    for rows in searcher.view.scan("deleted_faces", [*shown, "embedding"]):
        rows = kept(rows, ~nulls(rows, "embedding"))
        scores, matches = _judged(searcher, vectors_of(rows, searcher.snapshot.recipe.dimension), probes, fpir)
        for face, score, match in zip(rows.select(shown).to_pylist(), scores, matches, strict=True):
            if match or face["face_id"] in grouped:
                hits.append(Hit(**face, score=score, match=match))
    return hits


def probes_among(vectors: Floats) -> Floats:
    """As many of a person's vectors as are worth searching for."""
    return vectors[:: max(1, math.ceil(len(vectors) / _MOST_PROBES))]


def as_hits(searcher: Searcher, faces: Sequence[str], probes: Floats, fpir: float) -> list[Hit]:
    """The searchable faces among these, each with its best score against the probes."""
    rows, vectors = stored_faces(searcher, faces)
    return searcher.hits(rows, *_judged(searcher, vectors, probes, fpir))


def _judged(searcher: Searcher, vectors: Floats, probes: Floats, fpir: float) -> tuple[list[float], list[bool]]:
    """Each vector's best score with any probe, or 0 if there is no probe, and whether it matches any."""
    scores = np.clip(vectors @ probes.T, -1, 1).astype(float)
    matches = scores >= searcher.matcher.needed(vectors, probes, fpir, searcher.snapshot.faces)
    best = scores.max(axis=1) if len(probes) else np.zeros(len(vectors))
    return best.round(6).tolist(), (matches.sum(axis=1) > 0).tolist()
