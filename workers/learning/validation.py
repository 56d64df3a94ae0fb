"""Scoring vectors of people that training never saw."""

import numpy as np

from schemas.arrays import Floats, Ints
from schemas.learning import Scores
from workers.learning.metrics import best_threshold, stranger_scores
from workers.learning.ranks import Distractors, rank_probes

_MOST_PROBES = 20_000
_FALSE_ACCEPTS = 0.001


def scores_of(vectors: Floats, people: Ints) -> Scores:
    """Each person's first face is enrolled and the others are probes. `people` is in order."""
    random = np.random.default_rng(0)
    first = np.diff(people, prepend=-1) != 0
    mates = np.flatnonzero(first)
    probes = np.sort(random.permutation(np.flatnonzero(~first))[:_MOST_PROBES])
    nobody = Distractors(mates[:0], vectors[:0], 0, 0, vectors, len(mates))
    ranks = rank_probes(vectors[probes], np.searchsorted(mates, probes) - 1, vectors[mates], nobody)

    true, false = ranks.mate_score, stranger_scores(vectors, people)
    some = false[: len(true)]
    balanced = np.concatenate([true, some])
    threshold = best_threshold(balanced, same=np.arange(len(balanced)) < len(true))
    return Scores(
        accuracy=round(float(np.mean(true >= threshold) + np.mean(false < threshold)) / 2, 4),
        tar=round(float(np.mean(true > np.quantile(false, 1 - _FALSE_ACCEPTS))), 4),
        rank1=round(float(np.mean(ranks.rank == 1)), 4),
    )


def merit(scores: Scores) -> float:
    """The one number by which packs are compared."""
    return scores.rank1 + scores.tar


def is_better(after: Scores, before: Scores) -> bool:
    """A gain in accepted pairs never makes up for a loss in rank 1."""
    return after.rank1 >= before.rank1 and merit(after) > merit(before)
