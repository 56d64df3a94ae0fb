"""Measuring how different people score against each other, in faces that may have few labels or none.

Some faces are drawn at random, and each is compared with all the faces. Score matrices are (drawn, faces).
"""

import math
from statistics import NormalDist

import numpy as np

from index.matching.thresholds import POWER, stretch
from schemas.arrays import Floats, Ints, Mask, unit
from schemas.log import Bulk, Calibration

ENOUGH_PEOPLE = 100
_DRAWN = 1000  # faces that are compared with all the others

# The tail is fitted at two scores: where a drawn face has this many strangers above it. Labels allow the fit to go five
# times deeper. Without labels, it has to stay where strangers far outnumber the person's own unrecognised photos.
_ANCHORS = (1.0, 20.0)
_LABELLED_DEPTH = 5
# The link is the score from which two unlabelled faces are taken for one person: the threshold for this rate.
_LINK_RATE = 0.01
# Real tails reach this many times further than Gaussian tails. The link comes from the bulk of the scores and not from
# the fitted tail, which would feed on itself: too low a link hides look-alikes, and too high a link counts a person's
# own photos as look-alikes.
_HEAVY_TAIL = 1.15


def fit_strangers(vectors: Floats, labels: Ints, penalties: Floats | None = None) -> Calibration | None:
    """Fit the tail of the scores between different people. None if there are too few such pairs.

    `labels` numbers the identities, with -1 for none. Scores are measured less both faces' `penalties`. The result's
    `probes` field counts the people among the drawn faces, each person once.
    """
    penalties = np.zeros(len(vectors), np.float32) if penalties is None else penalties
    readable = penalties == 0  # the rate is stated for readable faces; penalties hold poorer faces below it
    by_labels = len(np.unique(labels[readable & (labels >= 0)])) >= ENOUGH_PEOPLE
    pool = np.flatnonzero(readable & (labels >= 0) if by_labels else readable)
    if not len(pool):
        return None
    drawn = np.random.default_rng(0).permutation(pool)[:_DRAWN]
    scores, surely_same, unknown = _compared(vectors, labels, drawn)
    centre, spread = _bulk(scores, surely_same, unknown)
    link = math.tanh(centre + _HEAVY_TAIL * spread * _deviations(len(vectors)))
    same = surely_same | (unknown & (scores >= link))
    _add_other_photos(same, unknown, vectors, link)
    scores[:, ~readable] = np.tanh(stretch(scores[:, ~readable]) - penalties[~readable])
    return _fit(scores, same, centre, spread, by_labels)


def stranger_bulk(vectors: Floats, labels: Ints) -> tuple[float, float]:
    """The centre and spread of atanh(score) between different people."""
    drawn = np.random.default_rng(0).permutation(len(vectors))[: _DRAWN // 4]
    return _bulk(*_compared(vectors, labels, drawn))


def _compared(vectors: Floats, labels: Ints, drawn: Ints) -> tuple[Floats, Mask, Mask]:
    """The drawn faces' scores with all faces, the pairs known to be one person, and the pairs that lack a label."""
    surely_same = (labels[drawn, None] == labels) & (labels >= 0)
    surely_same[np.arange(len(drawn)), drawn] = True
    unknown = (labels[drawn, None] < 0) | (labels < 0)
    return vectors[drawn] @ vectors.T, surely_same, unknown


def _low_link(scores: Floats) -> float:
    """A rough link from the least typical drawn faces, which even a person who fills the gallery cannot raise."""
    step = 1 + scores.shape[1] // 1000
    low, middle = np.quantile(stretch(scores[:, ::step]), [0.16, 0.5], axis=1)  # one standard deviation apart
    rows = np.argsort(middle)[: max(5, len(middle) // 10)]
    spread = np.median(middle[rows] - low[rows])
    return math.tanh(np.median(middle[rows]) + spread * _deviations(scores.shape[1]))


def _deviations(faces: int) -> float:
    """How many standard deviations above the centre the link would lie if scores were Gaussian."""
    return NormalDist().inv_cdf(1 - _LINK_RATE / faces)


def _bulk(scores: Floats, surely_same: Mask, unknown: Mask) -> tuple[float, float]:
    """The centre and spread of atanh(score) between different people. Each drawn person has the same weight."""
    same = surely_same | (unknown & (scores >= _low_link(scores)))
    some = np.s_[:, :: 1 + scores.shape[1] // 500]
    weights = (~same[some] + 1e-9) / same.sum(axis=1, keepdims=True)
    quantiles = np.quantile(scores[some].ravel(), [0.5, 0.84], weights=weights.ravel(), method="inverted_cdf")
    centre, high = stretch(quantiles)  # one standard deviation apart
    return float(centre), float(high - centre)


def _add_other_photos(same: Mask, unknown: Mask, vectors: Floats, link: float) -> None:
    """Add to `same`, in place, the faces that link to the average of a drawn person's photos.

    A poor photo that resembles none of a person's photos enough often does resemble their average.
    """
    rows = np.flatnonzero((same.sum(axis=1) > 1) & unknown.any(axis=1))
    # Each person counts once towards the typical face.
    weights = 1 / same.sum(axis=1, dtype=np.float32)
    averages = (same.astype(np.float32) @ vectors) * weights[:, None]
    typical = np.average(averages, axis=0, weights=weights)
    # Averaging pulls towards the typical face, which would raise every score; undo that.
    people = unit(typical + unit(averages[rows] - typical) * np.sqrt(max(0, 1 - typical @ typical)))
    same[rows] |= unknown[rows] & (people.astype(np.float32) @ vectors.T >= link)


def _fit(scores: Floats, same: Mask, centre: float, spread: float, by_labels: bool) -> Calibration | None:
    """Fit an exponential tail through the scores at the two anchors. `same` marks the pairs that are one person."""
    photos = same.sum(axis=1)
    weights = 1 / photos
    faces = scores.shape[1]
    strangers = float(np.average(faces - photos, weights=weights))
    people = _people_among(photos, faces)
    if people < 3 or strangers < 4:
        return None
    many = min(_ANCHORS[1] / (_LABELLED_DEPTH if by_labels else 1), max(1.0, 0.03 * strangers))
    few = many * _ANCHORS[0] / _ANCHORS[1]

    kept = min(faces, 256)
    # Each drawn face's highest scores with strangers.
    tops = np.partition(np.where(same, np.float32(-1), scores), -kept, axis=1)[:, -kept:].ravel()
    order = np.argsort(-tops)
    # For each top score, best first: how many strangers reach it against the average drawn face.
    above = np.cumsum(np.repeat(weights / weights.sum(), kept)[order])
    anchor_scores = tops[order[np.searchsorted(above, [few, many])]]
    high, low = np.maximum(0, stretch(anchor_scores) - centre) ** POWER
    scale = float(high - low) / math.log(many / few)
    return Calibration(
        basis="labels" if by_labels else "gallery",
        centre=centre,
        location=float(high) + scale * math.log(few / strangers),
        scale=scale,
        probes=people,
        sample=faces,
        bulk=Bulk(centre=centre, spread=spread, people=people),
    )


def _people_among(photos: Ints, faces: int) -> int:
    """Estimate how many people the drawn faces show. `photos` counts each drawn person's photos among `faces`."""
    chance = len(photos) / faces
    person_is_drawn = 1 - (1 - chance) ** photos
    expected_draws = photos * chance
    return round(float((person_is_drawn / expected_draws).sum()))
