"""Choosing how hard a search looks, by measuring made-up probes against exact search in one shard."""

import math

import numpy as np

from index.build.encoding import HEAVY
from index.build.second_photos import Probes, SecondPhotos
from index.matching.thresholds import stretch, threshold_for
from index.search.filters import EVERYTHING
from index.search.quantizer import Quantizer
from index.search.ranking import Ranking
from index.search.shard import OpenShard
from index.search.shard_search import Asked, Effort, search_shard
from index.search.shard_set import numpy_on_one_thread
from index.search.sizing import reach
from index.tables.view import View
from schemas.arrays import Floats
from schemas.log import Tuning
from schemas.readability import NO_PENALTIES

_LIST_PROBES = 20_000  # whose own list is ranked, which needs no search
_PROBES, _STRANGERS, _K = 1000, 50, 10  # that are searched for exactly
_EARLY_PROBES = 6000
_LIST_MISSES = 0.002  # the share of probes whose own list may go unscanned
# Of the best hit, and of all matches, which include the chance matches that no template leads to:
_LEAST_RECALL = np.array([0.993, 0.99])  # below this, more lists are scanned
_AMPLE_RECALL = np.array([0.997, 0.995])  # what lies above this may be spent on speed, besides the following
_CODE_MISSES = np.array([0.001, 0.004])  # that too few candidates may cost
_EARLY_MISSES = np.array([0.001, 0.0015])  # that ending early may cost
_CANDIDATES = 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512
_USUAL_RATE = 0.01
# In steps from the usual score between strangers to the best score that a stranger usually finds:
_NEAR, _MATCH, _CLEAR = 0.85, 1.2, 1.6


def tune(view: View, shard: OpenShard, quantizer: Quantizer, faces: int) -> Tuning:
    """The least effort with which nearly all probes find their best face and their matches, and the recall at it."""
    photos, lists = SecondPhotos(shard, quantizer.mean), len(quantizer.centroids)
    trial = _Trial(view, shard, quantizer, photos)
    probes = max(reach(lists), _lists_needed(shard, quantizer, photos))
    tuning = Tuning(
        probes=probes, candidates=_CANDIDATES[-1], recall=0, faces=faces, near=trial.near, clear=trial.clear
    )

    def changed(**settings: float) -> Tuning:
        return tuning.model_copy(update=settings)

    while ((recalls := trial.recalls(tuning)) < _LEAST_RECALL).any() and tuning.probes < lists:
        tuning = changed(probes=min(lists, math.ceil(1.25 * tuning.probes)))
    for candidates in _CANDIDATES:
        fewer = trial.recalls(changed(candidates=candidates))
        if (fewer >= np.minimum(_AMPLE_RECALL, recalls - _CODE_MISSES)).all():
            break
    tuning, recalls = changed(candidates=candidates), fewer
    if shard.is_grouped:
        tuning, recalls = _ending_early(trial, tuning, recalls, photos.probes(_EARLY_PROBES, 1), reach(lists))
    recall, match_recall = recalls.round(4).tolist()
    return changed(recall=recall, match_recall=match_recall)


def _ending_early(
    trial: _Trial, tuning: Tuning, recalls: np.ndarray, probes: Probes, first: int
) -> tuple[Tuning, np.ndarray]:
    """Let a clear match end a search after `first` lists or more, if that costs little. Also lowers the recalls.

    The cost lies in people who have several templates. It takes many probes to see, but no exact search.
    """
    whole = trial.search(tuning, probes)
    while 2 * first <= tuning.probes:
        early = tuning.model_copy(update={"first_probes": first})
        lower = recalls * trial.shares_found(whole, trial.search(early, probes), probes)
        if (lower >= np.minimum(_AMPLE_RECALL, recalls - _EARLY_MISSES)).all():
            return early, lower
        first = math.ceil(1.5 * first)
    return tuning, recalls


def _lists_needed(shard: OpenShard, quantizer: Quantizer, photos: SecondPhotos) -> int:
    probes = photos.probes(_LIST_PROBES)
    heavy = shard.spans(probes.templates)[1] >= HEAVY
    own = quantizer.lists_of(quantizer.project(shard.vectors(probes.templates)), heavy)
    projected = quantizer.project(probes.vectors)
    ranks = quantizer.ranks(projected, np.matvec(quantizer.centroids[own], projected).max(axis=1))
    needed = np.quantile(ranks, 1 - _LIST_MISSES, weights=probes.weights, method="inverted_cdf") + 1
    return min(len(quantizer.centroids), int(needed))


class _Trial:
    """Some probes with their exact answers, and the scores that count as near, as a match and as clear."""

    def __init__(self, view: View, shard: OpenShard, quantizer: Quantizer, photos: SecondPhotos) -> None:
        self._shard, self._quantizer, self._dead = shard, quantizer, view.dead
        self._probes, strangers = photos.probes(_PROBES), photos.strangers(_STRANGERS)
        scores, rows = shard.search_exactly(np.vstack([self._probes.vectors, strangers]), _K, view.dead)
        usual, best = stretch(np.array([(strangers @ quantizer.mean).mean(), np.median(scores[_PROBES:, 0])]))
        near, match, clear = np.tanh(usual + np.array([_NEAR, _MATCH, _CLEAR]) * (best - usual)).tolist()
        if view.snapshot.calibration:
            match = threshold_for(view.snapshot, _USUAL_RATE, view.snapshot.faces).threshold
        self.near, self.clear = round(near, 4), round(max(match, clear), 4)
        self._exact, self._match = Ranking(scores[:_PROBES], rows[:_PROBES]), match

    def recalls(self, tuning: Tuning) -> np.ndarray:
        return self.shares_found(self._exact, self.search(tuning, self._probes), self._probes)

    def search(self, tuning: Tuning, probes: Probes) -> Ranking:
        effort = Effort.of(tuning, self._quantizer, _K, EVERYTHING)

        def ranked(vectors: Floats) -> Ranking:
            asked = Asked.of(vectors, self._quantizer, effort, NO_PENALTIES)
            return search_shard(self._shard, asked, effort, self._dead)

        with numpy_on_one_thread():
            parts = list(map(ranked, np.array_split(probes.vectors, len(probes.vectors) // _PROBES)))
        return Ranking(*map(np.vstack, zip(*parts, strict=True)))

    def shares_found(self, wanted: Ranking, found: Ranking, probes: Probes) -> np.ndarray:
        """The shares of the wanted best hits, and of the wanted matches, that were found."""
        has_best = found.scores[:, 0] >= wanted.scores[:, 0] - 1e-5  # an equal face will do
        is_found = (wanted.rows[:, :, None] == found.rows[:, None]).any(axis=2)
        is_found |= found.scores[:, -1:] >= wanted.scores - 1e-5
        is_match = wanted.scores >= self._match
        matches, missed = (probes.weights @ each.sum(axis=1) for each in (is_match, is_match & ~is_found))
        return np.array([1 - probes.weights @ ~has_best, 1 - missed / max(1e-9, matches)], float)
