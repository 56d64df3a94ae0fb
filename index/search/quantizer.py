"""What is trained once and shared by all shards: a projection, the lists' centroids and the codebooks."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from index.search.sizing import CODED_DIMENSIONS, FLAT_ASSIGNMENT_LISTS, LONG_CODE
from index.search.templates import sums_by
from schemas.arrays import Floats, Ints, Mask, unit

_SAMPLE_A_LIST = 32
_LEAST_SAMPLE = 20_000
_SURE = 0.4  # of the way from the usual score between strangers to 1
_VARIANCE_KEPT = 0.9
_LEAST_CODED = 128  # dimensions; fewer save nothing, and lose faces that are unlike most of the gallery
_HELD_OUT = 32  # every 32nd face is held out, to learn how far from a centroid faces usually lie
_REMOTE_SPREADS = 2.5  # a face is remote if it scores this many deviations below the median with its centroid
_OUTLIER_SPREADS = 6  # a face is an outlier if the projection keeps this many deviations less of it than usual
_ROUNDING = 0.01
MOST_LISTS = 4  # that one template is stored in
# Sample faces in a list. A centroid of fewer faces would be one person's vector, which no erasure could remove.
_LEAST_MEMBERS = 4
_LISTS_RESCORED = 16  # in finding the nearest of many lists
_ROUNDS = 4  # of k-means on a sample; faces form no tight clusters, so more gain nothing
# A round on all the templates moves each centroid towards the very templates that it will hold.
_WHOLE_ROUNDS, _MOST_WHOLE = 3, 4_000_000
_FEW_LISTS = 64  # FAISS sorts the nearest lists, which is slow for more
_SCORES_AT_ONCE = 1 << 18


@dataclass(frozen=True)
class Quantizer:
    """Projects vectors, assigns them to inverted lists, and holds the codebooks that encode their residuals."""

    mean: Floats  # (dimension,)
    axes: Floats  # (dimension, coded)
    centroids: Floats  # (lists, coded), all of one length, so the inner product picks the nearest
    codebooks: Floats  # flat, as FAISS holds them
    remote: float = 0  # a face that scores less with its nearest centroid lies far from all of them
    code_bytes: int = LONG_CODE
    least_kept: float = 0  # share of a face's squared length that the projection keeps, unless it is an outlier

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **{field.name: getattr(self, field.name) for field in fields(self)})

    @cached_property
    def sure_score(self) -> float:
        """A search scores all the faces of a template that reaches this. A face that does not has a code of its own."""
        usual = float(self.mean @ self.mean)
        return usual + _SURE * (1 - usual)

    def project(self, vectors: Floats) -> Floats:
        """Centre the vectors, project them onto the coded axes, and scale them to unit length."""
        return _projected(vectors, self.mean, self.axes)

    def project_with_outliers(self, vectors: Floats) -> tuple[Floats, Floats]:
        """As `project`, and for each vector a figure that is positive for an outlier, and grows with its oddness.

        An outlier lies largely off the coded axes, so codes say little of its scores with other outliers.
        """
        coded, kept = _coded(vectors, self.mean, self.axes)
        return unit(coded), self.least_kept - kept

    def assign(self, projected: Floats) -> Ints:
        """The list that each face is stored in."""
        return _nearest(self._assigner, projected)

    def lists_of(self, projected: Floats, heavy: Mask) -> Ints:
        """The lists that each template is stored in, as (templates, MOST_LISTS). Most repeat their one list.

        A remote template would be missed in its nearest list alone. A miss of a `heavy` one would lose many faces.
        """
        nearest = self.assign(projected)
        lists = np.repeat(nearest[:, None], MOST_LISTS, axis=1)
        several = heavy | (np.vecdot(projected, self.centroids[nearest]) < self.remote)
        if several.any():
            lists[several] = self.probe(projected[several], MOST_LISTS)[1]
        return lists

    def probe(self, projected: Floats, count: int, first: int = 0) -> tuple[Floats, Ints]:
        """The scores and numbers of the lists that each query scans. The `first` nearest come before the others."""
        if count <= _FEW_LISTS:
            return _best_lists(self._assigner, projected, count)
        scores, lists = np.empty((len(projected), count), np.float32), np.empty((len(projected), count), np.int64)
        step = max(32, _SCORES_AT_ONCE // len(self.centroids))
        for at in range(0, len(projected), step):
            distances = -projected[at : at + step] @ self.centroids.T
            lines = np.arange(len(distances))[:, None]
            nearest = np.argpartition(distances, count - 1, axis=1)[:, :count]
            if first:
                nearest = nearest[lines, np.argpartition(distances[lines, nearest], first - 1, axis=1)]
            scores[at : at + step], lists[at : at + step] = -distances[lines, nearest], nearest
        return scores, lists

    def ranks(self, projected: Floats, scores: Floats) -> Ints:
        """For each query, how many lists score above the given score."""
        step = max(32, _SCORES_AT_ONCE // len(self.centroids))
        ranks = np.empty(len(projected), np.int64)
        for at in range(0, len(projected), step):
            part = np.s_[at : at + step]
            ranks[part] = np.count_nonzero(projected[part] @ self.centroids.T > scores[part, None], axis=1)
        return ranks

    def flat_index(self) -> Any:
        return _flat(self.centroids)

    def empty_codes(self) -> Any:
        """An index of 4-bit residual codes, in the plain layout that can be added to code by code."""
        lists, coded = self.centroids.shape
        index = faiss.IndexIVFPQ(
            self.flat_index(), coded, lists, 2 * int(self.code_bytes), 4, faiss.METRIC_INNER_PRODUCT
        )
        faiss.copy_array_to_vector(self.codebooks, index.pq.centroids)
        index.is_trained = True
        return index

    @cached_property
    def _assigner(self) -> Any:
        return _assigner_for(self.centroids)


def train(
    sample_of: Callable[[int], Iterable[Floats]], templates: int, lists: int, code_bytes: int
) -> tuple[Quantizer, float]:
    """Fit a quantizer, and return it with the lists' imbalance. `sample_of` yields about so many templates, in parts.

    `templates` counts those that the quantizer is for, or is 0 if it will soon be replaced.
    """
    random = np.random.default_rng(0)
    first = np.concatenate(list(sample_of(_LEAST_SAMPLE)))
    mean = first.mean(axis=0)
    axes = _principal_axes(first - mean, random)

    def projected(count: int) -> Iterable[Floats]:
        return (_projected(part, mean, axes) for part in sample_of(count))

    sample = np.concatenate(list(projected(max(_LEAST_SAMPLE, _SAMPLE_A_LIST * lists))))
    unseen, sample = sample[::_HELD_OUT], np.delete(sample, np.s_[::_HELD_OUT], axis=0)

    def moved(centroids: Floats, parts: Iterable[Floats]) -> Floats:
        assigner, sums, sizes = _assigner_for(centroids), np.zeros_like(centroids), np.zeros(lists, np.int64)
        for part in parts:
            nearest = _nearest(assigner, part)
            sums += sums_by(nearest, part, lists)
            sizes += np.bincount(nearest, minlength=lists)
        for number in np.flatnonzero(sizes < _LEAST_MEMBERS):
            sums[number] += sample[random.integers(len(sample), size=2 * _LEAST_MEMBERS)].sum(axis=0)
        return unit(sums)

    centroids = sample[random.choice(len(sample), lists, replace=False)]
    for _ in range(_ROUNDS):
        centroids = moved(centroids, [sample])
    unseen_scores = np.vecdot(unseen, centroids[_nearest(_assigner_for(centroids), unseen)])
    for _ in range(_WHOLE_ROUNDS if 0 < templates <= _MOST_WHOLE else 0):
        centroids = moved(centroids, projected(templates))

    some = sample[random.permutation(len(sample))[:_LEAST_SAMPLE]]
    nearest = _nearest(_assigner_for(centroids), some)
    # Residuals are smallest when the centroids are as long as their members' mean projection onto them.
    length = np.vecdot(some, centroids[nearest]).mean()
    centroids *= length
    codec = faiss.ProductQuantizer(sample.shape[1], 2 * code_bytes, 4)
    codec.train(some - centroids[nearest])
    low, usual = np.quantile(length * unseen_scores, [0.16, 0.5])  # one standard deviation apart
    remote = float(usual - _REMOTE_SPREADS * (usual - low))
    low, usual = np.quantile(_coded(first, mean, axes)[1], [0.16, 0.5])
    least_kept = float(usual - _OUTLIER_SPREADS * (usual - low) - _ROUNDING)
    codebooks = faiss.vector_to_array(codec.centroids)
    quantizer = Quantizer(mean, axes, centroids, codebooks, remote, code_bytes, least_kept)
    return quantizer, imbalance(np.bincount(nearest, minlength=lists))


def imbalance(list_sizes: Ints) -> float:
    """How many times more often two faces share a list than if all lists were equally likely."""
    sizes = list_sizes.astype(float)
    return float(len(sizes) * (sizes * (sizes - 1)).sum() / max(1, sizes.sum() * (sizes.sum() - 1)))


def _principal_axes(centred: Floats, random: np.random.Generator) -> Floats:
    """The few axes that hold most of the variance, turned so that each sub-quantizer gets an equal share."""
    variances, directions = np.linalg.eigh((centred.T @ centred).astype(np.float64))
    needed = np.searchsorted(np.cumsum(variances[::-1]), _VARIANCE_KEPT * variances.sum()) + 1
    needed = max(needed, min(len(variances), _LEAST_CODED))
    coded = next((size for size in CODED_DIMENSIONS if size >= needed), CODED_DIMENSIONS[-1])
    strongest = directions[:, ::-1][:, :coded]
    rotation, _ = np.linalg.qr(random.standard_normal((coded, coded)))
    axes: Floats = (strongest @ rotation[: strongest.shape[1]]).astype(np.float32)
    return axes


def _projected(vectors: Floats, mean: Floats, axes: Floats) -> Floats:
    return unit(vectors @ axes - mean @ axes)


def _coded(vectors: Floats, mean: Floats, axes: Floats) -> tuple[Floats, Floats]:
    """The centred vectors on the coded axes, and the share of each one's squared length that is left."""
    coded = vectors @ axes - mean @ axes
    whole = np.vecdot(vectors, vectors) - 2 * (vectors @ mean) + mean @ mean
    return coded, np.vecdot(coded, coded) / np.maximum(whole, np.float32(1e-9))


def _flat(centroids: Floats) -> Any:
    index = faiss.IndexFlatIP(centroids.shape[1])
    index.add(centroids)
    return index


def _assigner_for(centroids: Floats) -> Any:
    """A FAISS index that finds a vector's nearest centroid: approximately, if there are many."""
    if len(centroids) <= FLAT_ASSIGNMENT_LISTS:
        return _flat(centroids)
    # Centroids of faces form no clusters, so HNSW and IVF over them are slower than this, or miss far more.
    coded = centroids.shape[1]
    index = faiss.index_factory(coded, f"PQ{coded // 2}x4fs,RFlat", faiss.METRIC_INNER_PRODUCT)
    index.train(centroids)
    index.add(centroids)
    return index


def _best_lists(assigner: Any, projected: Floats, count: int) -> tuple[Floats, Ints]:
    rescored = faiss.IndexRefineSearchParameters(k_factor=max(2, _LISTS_RESCORED / count))
    scores, lists = assigner.search(
        projected, count, params=rescored if isinstance(assigner, faiss.IndexRefine) else None
    )
    return scores, lists


def _nearest(assigner: Any, projected: Floats) -> Ints:
    nearest = np.empty(len(projected), np.int64)
    for at in range(0, len(projected), 16384):
        nearest[at : at + 16384] = _best_lists(assigner, projected[at : at + 16384], 1)[1][:, 0]
    return nearest
