"""Measuring how different people score against each other, in faces that may have few labels or none."""

import math
from statistics import NormalDist

import numpy as np

from index.matching.thresholds import POWER, stretch
from schemas.arrays import Floats, Ints, Mask
from schemas.log import Calibration

ENOUGH_PEOPLE = 100
_PROBES = 1000

# The tail is fitted where a probe has this many strangers above it. Labels allow it to go five times deeper.
# Without them, it has to stay where strangers far outnumber the probe's own unrecognised photos.
_ANCHORS = (1.0, 20.0)
_LABELLED_DEPTH = 5
_LINK_RATE = 0.01  # unlabelled faces that would match at this rate are taken for one person
# Real tails reach this many times further than Gaussian ones. The link comes from the bulk and not from the fit,
# which would feed on itself: too low a link hides look-alikes, and too high a one counts a person as their own.
_HEAVY_TAIL = 1.15


def fit_strangers(vectors: Floats, labels: Ints, penalties: Floats | None = None) -> Calibration | None:
    """`labels` numbers the identities, with -1 for none. Scores are measured less both faces' `penalties`.

    The result's `probes` counts each person once. None if there are too few pairs of different people.
    """
    penalties = np.zeros(len(vectors), np.float32) if penalties is None else penalties
    readable = penalties == 0  # the rate is stated for these; penalties hold poorer probes below it
    by_labels = len(np.unique(labels[readable & (labels >= 0)])) >= ENOUGH_PEOPLE
    pool = np.flatnonzero(readable & (labels >= 0) if by_labels else readable)
    if not len(pool):
        return None
    scores, surely_same, unknown = _compared(vectors, labels, np.random.default_rng(0).permutation(pool)[:_PROBES])
    centre, spread = _bulk(scores, surely_same, unknown)
    link = math.tanh(centre + _HEAVY_TAIL * spread * _deviations(len(vectors)))
    same = surely_same | (unknown & (scores >= link))
    _add_other_photos(same, unknown, vectors, link)
    scores[:, ~readable] = np.tanh(stretch(scores[:, ~readable]) - penalties[~readable])
    return _fit(scores, same, centre, by_labels)


def stranger_bulk(vectors: Floats, labels: Ints) -> tuple[float, float]:
    """The centre and spread of atanh(score) between different people."""
    return _bulk(*_compared(vectors, labels, np.random.default_rng(0).permutation(len(vectors))[: _PROBES // 4]))


def _compared(vectors: Floats, labels: Ints, probes: Ints) -> tuple[Floats, Mask, Mask]:
    """The probes' scores with all faces, the pairs that are one person, and the pairs of which labels say nothing."""
    surely_same = (labels[probes, None] == labels) & (labels >= 0)
    surely_same[np.arange(len(probes)), probes] = True
    return vectors[probes] @ vectors.T, surely_same, (labels[probes, None] < 0) | (labels < 0)


def _low_link(scores: Floats) -> float:
    """A rough threshold from the least typical probes, which even a person who fills the gallery cannot raise."""
    low, middle = np.quantile(stretch(scores[:, :: 1 + scores.shape[1] // 1000]), [0.16, 0.5], axis=1)
    rows = np.argsort(middle)[: max(5, len(middle) // 10)]
    spread = np.median(middle[rows] - low[rows])
    return math.tanh(np.median(middle[rows]) + spread * _deviations(scores.shape[1]))


def _deviations(faces: int) -> float:
    """Where the link would lie if scores were Gaussian."""
    return NormalDist().inv_cdf(1 - _LINK_RATE / faces)


def _bulk(scores: Floats, surely_same: Mask, unknown: Mask) -> tuple[float, float]:
    """The centre and spread of the scores between different people, counting each person once as a probe."""
    same = surely_same | (unknown & (scores >= _low_link(scores)))
    some = np.s_[:, :: 1 + scores.shape[1] // 500]
    weights = (~same[some] + 1e-9) / same.sum(axis=1, keepdims=True)
    centre, high = stretch(
        np.quantile(scores[some].ravel(), [0.5, 0.84], weights=weights.ravel(), method="inverted_cdf")
    )
    return float(centre), float(high - centre)


def _add_other_photos(same: Mask, unknown: Mask, vectors: Floats, link: float) -> None:
    """A poor photo that resembles none of a person's photos enough often does resemble their average."""
    rows = np.flatnonzero((same.sum(axis=1) > 1) & unknown.any(axis=1))
    # Each person counts once towards the typical face.
    weights = 1 / same.sum(axis=1, dtype=np.float32)
    averages = (same.astype(np.float32) @ vectors) * weights[:, None]
    typical = np.average(averages, axis=0, weights=weights)
    # Averaging pulls towards the typical face, which would raise every score; undo that.
    offsets = averages[rows] - typical
    offsets *= np.sqrt(max(0, 1 - typical @ typical)) / (np.linalg.norm(offsets, axis=1, keepdims=True) + 1e-9)
    people = typical + offsets
    people /= np.linalg.norm(people, axis=1, keepdims=True) + 1e-9
    same[rows] |= unknown[rows] & (people.astype(np.float32) @ vectors.T >= link)


def _fit(scores: Floats, same: Mask, centre: float, by_labels: bool) -> Calibration | None:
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
    tops = np.partition(np.where(same, np.float32(-1), scores), -kept, axis=1)[:, -kept:].ravel()
    order = np.argsort(-tops)
    above = np.cumsum(np.repeat(weights / weights.sum(), kept)[order])  # strangers for each probe
    high, low = np.maximum(0, stretch(tops[order[np.searchsorted(above, [few, many])]]) - centre) ** POWER
    scale = float(high - low) / math.log(many / few)
    return Calibration(
        basis="labels" if by_labels else "gallery",
        centre=centre,
        location=float(high) + scale * math.log(few / strangers),
        scale=scale,
        probes=people,
        sample=faces,
    )


def _people_among(photos: Ints, faces: int) -> int:
    """How many different people the probes show, given how many photos of each there are among `faces`."""
    chance = len(photos) / faces
    return round(float(((1 - (1 - chance) ** photos) / (photos * chance)).sum()))
