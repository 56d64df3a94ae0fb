"""Finding where an embedder puts the faces that it cannot read, by spoiling sample faces and embedding them."""

import logging
from pathlib import Path

import cv2
import numpy as np

from schemas.arrays import Floats, unit
from schemas.readability import PoorRegions, Readability, likeness_to
from workers.vision.embedder import Embedder
from workers.vision.geometry import Detections
from workers.vision.photo import Photo, warped
from workers.vision.regions_cache import read_regions, regions_file
from workers.vision.samples import FACE, PEOPLE, sample_faces
from workers.vision.spoiling import COVERINGS, SPOILINGS
from workers.vision.turning import Detector
from workers.vision.weights import cached

_FACES_A_REGION = 12  # different people, whose own looks cancel in the mean
_MIN_FACE = 40  # px
_NARROW_CONE = 0.5  # a usual score between strangers above this means that all vectors lie close to one axis
_LIMIT_SPREADS = 2.2  # times the distance from the clean samples' median likeness to their 95th percentile

logger = logging.getLogger(__name__)


def poor_regions(detector: Detector, embedder: Embedder, fingerprint: str, cache: Path) -> PoorRegions:
    """The pack's poor regions, which are measured once on each machine and then read from the cache."""

    def write(target: Path) -> None:
        logger.info("Measuring which faces this pack cannot read. That is done once on each machine.")
        target.write_bytes(Readability(pack=_measure(detector, embedder)).to_bytes())

    return read_regions(cached(regions_file(fingerprint, cache), write))


def _measure(detector: Detector, embedder: Embedder) -> PoorRegions:
    samples = sample_faces()
    clean = _embedded(samples, embedder)
    between_people = clean[:PEOPLE] @ clean[:PEOPLE].T
    stranger_score = float(np.median(between_people[np.triu_indices(PEOPLE, 1)]))
    # A detector guesses the landmarks that a cover hides, so covered faces are also aligned by its guesses.
    kinds = [(spoil, None) for spoil in SPOILINGS] + [(spoil, detector) for spoil in COVERINGS]
    chosen = np.arange(len(kinds) * _FACES_A_REGION).reshape(len(kinds), -1) % len(samples)
    centres = np.array(
        [
            _embedded([spoil(samples[row]) for row in rows], embedder, aligner).mean(axis=0)
            for (spoil, aligner), rows in zip(kinds, chosen, strict=True)
        ]
    )
    if stranger_score > _NARROW_CONE:  # damage then moves a face towards the axis, so that part has to stay
        weights, offsets = likeness_to(centres, stranger_score)
    else:  # what the samples share when clean is their studio and their population, and no sign of damage
        shared = unit(clean[chosen].mean(axis=1))
        damage = centres - (centres * shared).sum(axis=1, keepdims=True) * shared
        weights, offsets = unit(damage) / np.float32(np.sqrt(1 - stranger_score)), np.zeros(len(damage), np.float32)
    median, usual, high = np.quantile((clean @ weights.T - offsets).max(axis=1), [0.5, 0.65, 0.95]).tolist()
    return PoorRegions(weights, offsets, stranger_score, usual, median + _LIMIT_SPREADS * (high - median))


def _embedded(images: list[Floats], embedder: Embedder, detector: Detector | None = None) -> Floats:
    """Each image is aligned by the face that the detector finds in it, or else by where the samples' faces lie."""
    pixels = [np.clip(image, 0, 255).astype(np.uint8) for image in images]
    faces = [FACE] * len(pixels)
    if detector:
        photos = [Photo(cv2.imencode(".bmp", each[..., ::-1])[1].tobytes()) for each in pixels]
        found = detector.detect(photos, [_MIN_FACE] * len(photos))
        faces = [each[:1] if len(each) else FACE for each in found]
    transforms = embedder.transforms(Detections.joined(faces))
    return embedder.embed([warped(*each, embedder.side) for each in zip(pixels, transforms, strict=True)])
