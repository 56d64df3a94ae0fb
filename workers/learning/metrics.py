"""Figures from scores. A comparison in which a face was missed has the score -inf."""

from collections.abc import Iterable

import numpy as np

from schemas.arrays import Floats, Ints, Mask

_STRANGER_PAIRS = 100_000


def stranger_scores(vectors: Floats, people: Ints) -> Floats:
    """The scores of a seeded sample of the pairs of faces that show different people."""
    a, b = np.random.default_rng(0).integers(len(people), size=(2, _STRANGER_PAIRS))
    scores: Floats = np.einsum("ij,ij->i", vectors[a], vectors[b])[people[a] != people[b]]
    return scores


def best_threshold(scores: Floats, same: Mask) -> float:
    """The cut, halfway between two scores, that gets the most pairs right."""
    scores, same = scores[np.isfinite(scores)], same[np.isfinite(scores)]
    order = np.argsort(scores, kind="stable")
    edges = np.concatenate([[scores.min(initial=-1)], scores[order], [scores.max(initial=1)]])
    gains = np.concatenate([[0], np.cumsum(np.where(same[order], -1, 1))]).astype(float)
    gains[1:-1][np.diff(edges)[1:-1] == 0] = -np.inf  # no cut lies between equal scores
    cut = int(gains.argmax())
    return float(edges[cut] + edges[cut + 1]) / 2


def cross_validated(scores: Floats, same: Mask, folds: Ints) -> tuple[Mask, float]:
    """Which pairs are right at the threshold chosen on the other folds, and the mean of those thresholds."""
    thresholds = np.array(
        [best_threshold(scores[folds != fold], same[folds != fold]) for fold in range(folds.max() + 1)]
    )
    return ((scores >= thresholds[folds]) == same) & np.isfinite(scores), float(thresholds.mean())


def true_rates(true: Floats, false: Floats, rates: Iterable[float]) -> dict[str, float]:
    """The true accept rate at each false accept rate in `rates` that `false` has enough scores to measure."""
    measurable = [rate for rate in rates if 1 <= rate * len(false) < len(false)]
    if not measurable:
        return {}
    from sklearn.metrics import roc_curve  # type: ignore[import-untyped, unused-ignore]

    scores = np.concatenate([true, false], dtype=np.float64)
    scores[np.isneginf(scores)] = np.finfo(np.float32).min  # scikit-learn refuses infinite scores
    is_true = np.arange(len(scores)) < len(true)
    false_accepts, true_accepts, _ = roc_curve(is_true, scores, drop_intermediate=False)
    result = {}
    for rate in measurable:
        allowed = int(rate * len(false)) / len(false)
        result[f"{rate:g}"] = round(float(true_accepts[false_accepts <= allowed].max()), 4)
    return result


def roc(true: Floats, false: Floats) -> list[tuple[float, float]]:
    """Points (false accept rate, true accept rate) of the ROC curve, evenly spaced on a logarithmic axis."""
    rates = np.geomspace(1.001 / max(2, len(false)), 0.999, 60)
    return [(float(rate), share) for rate, share in true_rates(true, false, rates).items()]
