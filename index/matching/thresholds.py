"""The score at which a hit counts as a match.

Write a score between two people as `(atanh(score) - centre) ** POWER`. On that scale the share of pairs that
exceed a value falls e-fold with each step of `scale`, so two points of the tail give the threshold for any
gallery size and any rate.
"""

import math

import numpy as np

from schemas.arrays import Floats
from schemas.log import Calibration, Model
from schemas.results import Threshold
from schemas.snapshot import Snapshot

POWER = 1.2  # 2 would be a Gaussian tail; real faces have many more look-alikes than that

# For galleries too small to measure. Fitted on LFW for ArcFace (MobileFaceNet) and dlib, and then raised.
# FaceNet's is not measured: it is set from its customary 1:1 threshold, on the careful side.
_CAUTIOUS = {
    "arcface": Calibration(basis="pack", centre=0.005, location=0.08, scale=0.036),
    "dlib": Calibration(basis="pack", centre=1.207, location=0.11, scale=0.044),
    "facenet": Calibration(basis="pack", centre=0.02, location=0.12, scale=0.066),
}
_ARCFACE_DEVIATION = 0.092
_MARGIN = 0.75  # of the stated rate that is aimed at, since a fit to one sample can be a third off either way
HIGHEST = 0.9995  # a copy of the same photo still matches
_SEEN_ENOUGH = 3  # false matches that the calibration's sample should have held at this rate


def threshold_for(snapshot: Snapshot, rate: float, faces: int) -> Threshold:
    """The score that a stranger reaches against any of `faces` faces in a share `rate` of searches."""
    calibration = snapshot.calibration or cautious(snapshot.recipe.model)
    if (whole := calibration.whole) and faces > calibration.sample:
        # Searches of the gallery itself measured this, so it needs no margin for being extrapolated.
        calibration = calibration.model_copy(update={**whole.model_dump(), "sample": whole.faces})
        score = score_at(calibration, rate / _MARGIN, faces)
    else:
        score = score_at(calibration, rate, faces)
    return Threshold(
        threshold=round(min(HIGHEST, score), 4),
        threshold_basis=calibration.basis,
        threshold_extrapolated=rate * calibration.probes * calibration.sample < _SEEN_ENOUGH * max(1, faces),
    )


def score_at(calibration: Calibration, rate: float, faces: int) -> float:
    """The score at which the calibration's tail gives this rate against `faces` faces, with a safety margin."""
    height = calibration.location + calibration.scale * math.log(max(1, faces) / (_MARGIN * rate))
    return math.tanh(calibration.centre + max(0, height) ** (1 / POWER))


def stretch(scores: Floats) -> Floats:
    """atanh(score), clipped to stay finite. Calibrations and penalties are on this scale."""
    stretched: Floats = np.arctanh(np.clip(scores, -0.9999, 0.9999))
    return stretched


def cautious(model: Model | None) -> Calibration:
    """The calibration for a gallery of this model that is too small to measure."""
    if not (model and model.strangers):
        return _CAUTIOUS[model.layout if model else "arcface"]
    # Training moves strangers' scores. A few people show the bulk of the scores but not their tail, so ArcFace's tail
    # is widened to match the measured deviation.
    usual, (mean, deviation) = _CAUTIOUS["arcface"], model.strangers
    wider = max(1.0, deviation / _ARCFACE_DEVIATION) ** POWER
    centre = max(usual.centre, mean)
    return Calibration(basis="pack", centre=centre, location=wider * usual.location, scale=wider * usual.scale)


def true_match_rate(snapshot: Snapshot, threshold: float) -> float | None:
    """The share of labelled faces whose best other photo reaches the threshold."""
    if not (snapshot.calibration and snapshot.calibration.mate_scores):
        return None
    return round(float(np.mean(np.array(snapshot.calibration.mate_scores) >= threshold)), 2)
