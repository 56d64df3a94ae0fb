"""Whether two groups of faces are one person, by bars that come from the gallery's calibration.

Two groups are joined if the mean score between their faces reaches the strict bar. A large group is a likelier home
for a face than a lone face is, so its bar is lower. It keeps that bar only while its own faces stay close to each
other, which stops a group of look-alikes from growing. Bars are on the scale of atanh(score).
"""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from index.matching.thresholds import cautious, score_at, stretch
from schemas.arrays import Floats
from schemas.snapshot import Snapshot

_RATE = 0.015  # the share of lone faces that may reach the strict bar with some stranger
_MOST_ODDS = 10  # a group counts as at most this many times likelier than a lone face
_NEAR_MISS = 3  # a pair that would pass at this many times the rate is worth a look
_SHRINKAGE = (
    0.42  # at 0 the lower bar is for the mean score too, and at 0.5 for the cosine with the larger group's mean
)
_LOOSENESS = 0.04  # how far the mean score within a group may lie below the strict bar
_PENALTY_SHARE = 0.5  # of the penalties of poor faces
_HEAVY_TAIL = 1.2  # real tails reach this many times further than Gaussian tails
# With few people, the tail that is fitted without labels is mostly their own weak photos. The bar then comes from the
# bulk of the scores, or with hardly any people from the pack. These are the numbers of people at which that changes.
_PACK_TO_BULK, _BULK_TO_FIT = (5, 30), (100, 400)


class Groups(NamedTuple):
    """What the bars need to know of each of some groups."""

    sizes: Floats
    squares: Floats  # the squared length of the sum of its vectors
    penalties: Floats  # summed over its faces


class Verdicts(NamedTuple):
    """For each pair of groups."""

    scores: Floats  # the mean score between their faces, less the penalties
    margins: Floats  # they are joined from 0 up
    near_misses: Floats  # they are worth a look from 0 up


class Bars:
    """The bars for a gallery of this snapshot's model and size."""

    def __init__(self, snapshot: Snapshot) -> None:
        calibration = snapshot.calibration or cautious(snapshot.recipe.model)
        self._stranger_score = math.tanh(calibration.centre)
        self._odds = np.arange(1.0, _MOST_ODDS + 1)
        self._bars = np.array([_bar(snapshot, _RATE, odds) for odds in self._odds])
        self._near_bars = np.array([_bar(snapshot, _NEAR_MISS * _RATE, odds) for odds in self._odds])

    @property
    def least_score(self) -> float:
        """Two groups are compared only if a face of one has this score with a face of the other."""
        return math.tanh(self._near_bars[-1])

    def judge(self, a: Groups, b: Groups, products: Floats) -> Verdicts:
        """`products` has the inner product of the sums of each pair."""
        penalties = (_PENALTY_SHARE * (a.penalties / a.sizes + b.penalties / b.sizes)).astype(np.float32)
        between, sizes = products / (a.sizes * b.sizes), a.sizes + b.sizes
        within = (a.squares + b.squares + 2 * products - sizes) / (sizes * (sizes - 1))
        usual = self._stranger_score
        shrinkage = np.where(a.sizes > b.sizes, self._tightness(a), self._tightness(b)) ** _SHRINKAGE
        likeness = stretch((usual + (between - usual) / shrinkage).astype(np.float32))
        # The odds fall quickly as the smaller group grows: several faces that agree are likely a person of their own.
        bars = np.interp(np.maximum(a.sizes, b.sizes) / np.minimum(a.sizes, b.sizes) ** 2, self._odds, self._bars)
        strict = self._bars[0]
        lenient = np.minimum(likeness - bars, stretch(within) - (strict - _LOOSENESS))
        margins = np.maximum(stretch(between) - strict, lenient) - penalties
        near_bars = np.interp(np.maximum(a.sizes, b.sizes), self._odds, self._near_bars).astype(np.float32)
        return Verdicts(stretch(between) - penalties, margins, likeness - penalties - near_bars)

    def _tightness(self, groups: Groups) -> Floats:
        """1 for identical faces, and near 0 for a group of many strangers."""
        usual = self._stranger_score
        tightness: Floats = np.maximum(0.1, (groups.squares / groups.sizes**2 - usual) / max(1e-6, 1 - usual))
        return tightness


def _bar(snapshot: Snapshot, rate: float, odds: float) -> float:
    """The bar for joining a group that is `odds` times likelier than a lone face."""
    faces, by_pack = max(1, snapshot.faces), cautious(snapshot.recipe.model)
    calibration = snapshot.calibration or by_pack
    packed, fitted = (math.atanh(min(0.9999, score_at(each, rate * odds, faces))) for each in (by_pack, calibration))
    if not (bulk := calibration.bulk):
        return fitted
    # A face that joins a large group was compared with each person once, and not with each of their faces.
    comparisons = max(bulk.people, faces / odds**2)
    deviations = NormalDist().inv_cdf(1 - min(0.01, rate * odds / comparisons))
    from_bulk = bulk.centre + _HEAVY_TAIL * bulk.spread * deviations
    if not snapshot.recipe.model:  # nothing is known of such vectors, which may all lie close together
        packed = max(fitted, from_bulk)
    return float(np.interp(bulk.people, [*_PACK_TO_BULK, *_BULK_TO_FIT], [packed, from_bulk, from_bulk, fitted]))
