"""Made-up probes for tuning: further photos of a shard's people, as like them as their own photos are.

A photo's likeness is its cosine with the person's true direction, after centring. Two photos score the product.
"""

from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from index.search.shard import Stored
from index.search.templates import sums_by
from index.tables.keys import rows_in
from schemas.arrays import Floats, Ints, unit

_LFW = NormalDist(0.81, 0.097)  # with MobileFaceNet, where two photos of one person score 0.65 ± 0.11
# A gallery lacks the weak photos that grouping missed, and its own may be from few days. So this share of the probes
# is taken to be like LFW's, whatever the gallery shows.
_LFW_SHARE = 0.05
_PEOPLE, _LEAST_PEOPLE, _FACES_EACH = 8000, 200, 8  # that likeness is measured on
_NOISE_FACES = 2000


class Probes(NamedTuple):
    vectors: Floats
    weights: Floats  # the share of real searches that each stands for
    templates: Ints  # that each was made from


class SecondPhotos:
    """Draws probes for one shard. Every template is as likely as any other."""

    def __init__(self, shard: Stored, mean: Floats) -> None:
        self._shard, self._mean, self._random = shard, mean, np.random.default_rng(0)
        self._templates = shard.templates()
        faces = shard.vectors(shard.spans(self._random.choice(self._templates, _NOISE_FACES))[0]) - mean
        self._length = np.linalg.norm(faces, axis=1).mean()
        variances, directions = np.linalg.eigh(faces.T @ faces)
        self._spectrum = (directions * np.sqrt(np.maximum(0, variances))).T
        self._likeness = self._measured_likeness()

    def strangers(self, count: int) -> Floats:
        return unit(self._mean + self._length * unit(self._noise(count)))

    def probes(self, count: int, skew: float = 2) -> Probes:
        """Most misses are among the few probes far from their template. A `skew` above 1 draws those more often."""
        drawn = self._random.choice(self._templates, 16 * count)
        photos = self._random.choice(self._likeness, (len(drawn), 1 + _FACES_EACH))
        enrolled = np.arange(_FACES_EACH) < self._shard.spans(drawn)[1][:, None]
        signal, noise = (photos[:, 1:] * enrolled).sum(axis=1), ((1 - photos[:, 1:] ** 2) * enrolled).sum(axis=1)
        cosines = photos[:, 0] * signal / np.sqrt(signal**2 + noise)

        edges = np.linspace(0, 1, count + 1) ** skew  # quantiles
        chosen = np.argsort(cosines)[((edges[:-1] + edges[1:]) / 2 * len(drawn)).astype(int)]
        templates, cosines = drawn[chosen], cosines[chosen, None].astype(np.float32)
        people, away = unit(self._shard.vectors(templates) - self._mean), self._noise(count)
        away = unit(away - np.vecdot(away, people)[:, None] * people)
        vectors = unit(self._mean + self._length * (cosines * people + np.sqrt(1 - cosines**2) * away))
        return Probes(vectors, np.diff(edges).astype(np.float32), templates)

    def _measured_likeness(self) -> Floats:
        """A sample of photos' likeness: by each face's cosine with the others of its template, or else as on LFW."""
        usual = self._random.normal(_LFW.mean, _LFW.stdev, _PEOPLE * _FACES_EACH).clip(0.2, 0.97).astype(np.float32)
        firsts, counts = self._shard.spans(
            self._random.permutation(self._templates[self._templates >= self._shard.size])
        )
        # In a gallery of single photos, the few pairs are chance look-alikes and copies.
        if len(counts) < max(_LEAST_PEOPLE, len(self._templates) // 10):
            return usual
        chosen = np.argsort(counts < 3, kind="stable")[:_PEOPLE]  # two faces do not show which of them is weak
        firsts, counts = firsts[chosen], np.minimum(counts[chosen], _FACES_EACH)
        faces = unit(self._shard.vectors(rows_in(firsts, counts)) - self._mean)
        owners, others = np.repeat(np.arange(len(counts)), counts), np.repeat(counts - 1, counts)
        rest = sums_by(owners, faces, len(counts))[owners] - faces
        pair_score = np.clip((np.vecdot(faces, rest) / others).mean(), 0.1, 1)
        rest_likeness = np.sqrt(others * pair_score / (1 + (others - 1) * pair_score))
        own = (np.vecdot(faces, unit(rest)) / rest_likeness).clip(0.2, 0.99).astype(np.float32)
        return np.concatenate([own, usual[: round(_LFW_SHARE * len(own))]])

    def _noise(self, count: int) -> Floats:
        noise: Floats = self._random.standard_normal((count, len(self._mean)), np.float32) @ self._spectrum
        return noise
