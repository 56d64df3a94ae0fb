"""Measuring how strangers score against a whole large gallery: its own faces are searched for, less their own people.

A sample of the gallery holds hardly any pair of relatives or other rare look-alikes, which decide its false matches.
"""

import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from index.matching.calibration import SAMPLE
from index.matching.thresholds import POWER, stretch
from index.parallel import MapFunction
from index.people.neighbours import nearest_pairs
from index.people.roll import stored_people
from index.search.filters import Filter
from index.search.scatter import upkeep_searcher
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.parquet import ints, nulls, vectors_of
from index.tables.sampling import sample_faces
from index.tables.view import View
from schemas.arrays import Ints, Mask
from schemas.log import Calibration, Change, GalleryTail, Snapshot

LEAST_FACES = 5 * SAMPLE
_REMEASURE_GROWTH = 1.25
_PROBES, _LEAST_PROBES = 12_000, 2000
_HITS, _MOST_OWN = 48, 32  # a probe of a person with more faces would find little else
_LEAST_KNOWN = 0.25  # share of the people who are known apart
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
    are_strangers = they_are_known & (theirs != people[chosen][pairs.asked])
    best = np.full(chosen.sum(), sampled.centre)
    np.maximum.at(best, pairs.asked[are_strangers], (stretch(pairs.scores) - pairs.penalties)[are_strangers])

    quantiles = np.quantile(best, 1 - np.array(_ANCHORS), weights=1 / sizes[chosen], method="inverted_cdf")
    high, low = (quantiles - sampled.centre) ** POWER
    # Rarer look-alikes than were seen are taken to be at least as far out as the sample's tail has them.
    scale = max(sampled.scale, float(high - low) / math.log(_ANCHORS[1] / _ANCHORS[0]))
    location = float(high) - scale * math.log(known_share * snapshot.faces / _ANCHORS[0])
    return GalleryTail(centre=sampled.centre, location=location, scale=scale, probes=len(best), faces=snapshot.faces)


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
