"""Pairs of people who fell just short of being grouped, for a user to merge by naming."""

import numpy as np
import pyarrow as pa

from index.people.listing import described
from index.people.roll import Roll
from index.tables.keys import person_text, photo_key, photo_keys
from index.tables.view import View
from schemas.arrays import Mask
from schemas.summaries import LikelyMerge

_MOST_KEPT = 1000
MOST_LOOKED_AT = 5 * _MOST_KEPT


def likely_merges(view: View, leads: pa.Table) -> tuple[list[LikelyMerge], Mask]:
    """The likeliest merges, best first, and which of the leads they rest on."""
    best_first = np.argsort(-leads["score"].to_numpy(), kind="stable")[:MOST_LOOKED_AT]
    rows = leads.take(best_first).to_pylist()
    roll = Roll(view)
    roll.load(faces=[row[end] for row in rows for end in "ab"])
    opposed = {frozenset((member.person, other)) for member in roll.live.values() for other in member.apart or ()}
    ids = np.array([member.person for member in roll.members], np.int64)
    people = {person.person_id: person for person in described(view, ids)}
    photos = view.lookup("photos", photo_keys([row[end] for row in rows for end in "ab"]), ["photo"])
    paths = dict(zip(photos["key"].to_pylist(), photos["photo"].to_pylist(), strict=True))
    found: dict[frozenset[int], LikelyMerge] = {}
    used = np.zeros(len(leads), bool)
    for place, row in zip(best_first, rows, strict=True):
        ends = [roll.live[face] for face in (row["a"], row["b"]) if face in roll.live]
        pair = frozenset(member.person for member in ends)
        if len(pair) < 2 or pair in found or pair in opposed or len(found) == _MOST_KEPT:
            continue
        sides = [(people[person_text(member.person)], member.face_id) for member in ends]
        (first, ours), (second, theirs) = sorted(sides, key=lambda side: (not side[0].name, -side[0].faces))
        if not second.name:
            shown = paths[photo_key(ours)], paths[photo_key(theirs)]
            found[pair] = LikelyMerge(
                people=(first, second), faces=(ours, theirs), photos=shown, score=round(row["score"], 3)
            )
            used[place] = True
    return list(found.values()), used
