"""Measuring how strangers score against a whole large gallery: its own faces are searched for, less their own people.

A sample of the gallery holds hardly any pair of relatives or other rare look-alikes, which decide its false matches.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.matching.calibration import SAMPLE
from index.matching.thresholds import POWER, cautious, score_at, stretch
from index.parallel import MapFunction
from index.people.neighbours import Pairs, nearest_pairs
from index.people.roll import stored_people
from index.search.fetching import stored_faces
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.search.upkeep import upkeep_searcher
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.parquet import ints, nulls, vectors_of
from index.tables.sampling import sample_faces
from index.tables.view import View
from schemas.arrays import Floats, Ints, Mask
from schemas.log import Calibration, Change, GalleryTail
from schemas.snapshot import Snapshot

LEAST_FACES = 5 * SAMPLE
_REMEASURE_GROWTH = 1.25
_PROBES, _LEAST_PROBES = 12_000, 2000
_HITS, _MOST_OWN = 48, 32  # a probe of a person with more faces would find little else
_LEAST_KNOWN = 0.25  # share of the people who are known apart
_ROUNDS = 4
# On the scale of atanh(score):
_SURPRISE = 0.02  # how far the gallery's threshold must lie above the sample's for its groups to be doubted
_GAP = 0.2  # how much closer the faces of each of two people in a group are to their own than to the other's
_ANCHORS = 0.01, 0.05  # shares of the probes that find a stranger above the two scores that the tail is fitted to


def measure_look_alikes(job: Job, run: MapFunction, force: bool = False) -> None:
    """Measure a large, indexed gallery if its size has changed by a quarter, and commit the result."""
    job.refresh()
    snapshot, last = job.head, job.head.calibration
    if not (last and snapshot.release.tuning) or snapshot.faces < LEAST_FACES:
        return
    if not force and 1 / _REMEASURE_GROWTH < last.searched / snapshot.faces < _REMEASURE_GROWTH:
        return
    whole = _gallery_tail(job.view, last, run)
    is_final = whole or snapshot.grouped.covers >= snapshot.release.covers  # or grouping may yet show who is who
    measured = {"whole": whole, "searched": snapshot.faces if is_final else 0}

    def change(head: Snapshot) -> Change | None:
        updated = head.calibration and head.calibration.model_copy(update=measured)
        return None if updated == head.calibration else Change(calibration=updated)

    job.publish(change)


def _gallery_tail(view: View, sampled: Calibration, run: MapFunction) -> GalleryTail | None:
    """None if too few people are known apart."""
    snapshot = view.snapshot
    faces = pa.concat_tables(sample_faces(view, _PROBES, ["face_id", "identity", "embedding"]))
    people, sizes, known = _people_of(view, faces)
    known_share = float(np.average(known, weights=1 / sizes))
    chosen = known & (sizes <= _MOST_OWN)
    if known_share < _LEAST_KNOWN or chosen.sum() < _LEAST_PROBES:
        return None
    searcher, vectors = upkeep_searcher(view, run), vectors_of(faces, snapshot.recipe.dimension)
    chosen &= searcher.matcher.readability.penalties(vectors) == 0  # the rate is stated for readable faces
    if chosen.sum() < _LEAST_PROBES:
        return None
    pairs = nearest_pairs(searcher, vectors[chosen], _HITS, Filter(thorough=True))
    theirs, _, they_are_known = _people_of(view, pairs.found)
    is_own, is_named = theirs == people[chosen][pairs.asked], ~nulls(faces, "identity")[chosen]
    are_strangers, scores = they_are_known & ~is_own, stretch(pairs.scores) - pairs.penalties

    def anchors(counted: Mask) -> np.ndarray:
        best = np.full(chosen.sum(), sampled.centre)
        np.maximum.at(best, pairs.asked[counted], scores[counted])
        return np.array(np.quantile(best, 1 - np.array(_ANCHORS)))

    found = anchors(are_strangers)
    if is_named.mean() < 0.5:
        laws = sampled, cautious(snapshot.recipe.model)
        by_sample, by_pack = stretch(np.array([score_at(law, _ANCHORS[0], snapshot.faces) for law in laws]))
        if found[0] > by_sample + _SURPRISE and by_pack > found[0]:
            # Grouping went by the sample too, so it has taken the closest look-alikes for one person.
            joined, apart = _linkage(searcher, pairs, is_own & ~is_named[pairs.asked], run)
            for _ in range(_ROUNDS):
                found = anchors(are_strangers | (joined < np.minimum(found[0], apart - _GAP)))
        # Two looks of one person pass for two people here. So this is trusted only as far as real faces' tails go.
        found = np.minimum(found, max(by_sample, by_pack))

    high, low = (found - sampled.centre) ** POWER
    # Rarer look-alikes than were seen are taken to be at least as far out as the sample's tail has them.
    scale = max(sampled.scale, float(high - low) / math.log(_ANCHORS[1] / _ANCHORS[0]))
    location = float(high) - scale * math.log(known_share * snapshot.faces / _ANCHORS[0])
    return GalleryTail(
        centre=sampled.centre, location=location, scale=scale, probes=int(chosen.sum()), faces=snapshot.faces
    )


def _linkage(searcher: Searcher, pairs: Pairs, is_own: Mask, run: MapFunction) -> tuple[Floats, Floats]:
    """Cluster each probe's own faces again, by their mean scores. A probe's first pair is with itself.

    For each pair: the score at which its two faces join, and the one by which both have joined some face.
    """
    from scipy.cluster.hierarchy import cophenet, linkage
    from scipy.spatial.distance import squareform

    faces, vectors = stored_faces(searcher, pairs.found["face_id"].filter(is_own).unique().to_pylist(), run)
    rows = pc.index_in(pairs.found["face_id"], faces["face_id"]).fill_null(0).to_numpy()
    joined, apart = np.ones((2, len(rows)), np.float32)
    own = np.flatnonzero(is_own)
    for places in np.split(own, np.flatnonzero(np.diff(pairs.asked[own])) + 1):
        if len(places) >= 4:
            likeness = 1 - squareform(cophenet(linkage(vectors[rows[places]], "average", "cosine")))
            np.fill_diagonal(likeness, -1)
            nearest = likeness.max(axis=1)
            joined[places[1:]], apart[places] = likeness[0, 1:], np.minimum(nearest, nearest[0])
    return stretch(joined), stretch(apart)


def _people_of(view: View, faces: pa.Table) -> tuple[Ints, Ints, Mask]:
    """For each face: a number for its person, that person's size, and whether the person is known apart from others.

    A lone face with no name is not, since it may be a weak photo of somebody else in the gallery.
    """
    people, named = stored_people(view, faces["face_id"]).copy(), ~nulls(faces, "identity")
    members = np.sort(ints(view.lookup("rosters", people, []), "key"))
    sizes = np.maximum(1, np.searchsorted(members, people, "right") - np.searchsorted(members, people))
    by_name = named & (people == 0)
    people[by_name] = keys_of(pc.filter(faces["identity"], by_name).to_pylist())
    return people, sizes, named | (sizes > 1)
