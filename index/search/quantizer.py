"""What is trained once and shared by all shards: a projection, the lists' centroids and the codebooks."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import faiss
import numpy as np

from index.search.sizing import CODED_DIMENSIONS, FLAT_ASSIGNMENT_LISTS, SUBQUANTIZERS
from schemas.arrays import Floats, Ints

SAMPLE_A_LIST = 32
LEAST_SAMPLE = 20_000
_VARIANCE_KEPT = 0.9
_LEAST_CODED = 128  # dimensions; fewer save nothing, and lose faces that are unlike most of the gallery
_HELD_OUT = 32  # every 32nd face is held out, to learn how far from a centroid faces usually lie
_REMOTE_SPREADS = 2.5  # a face is remote if it scores this many deviations below the median with its centroid
_REMOTE_LISTS = 4  # that a remote face is stored in
# Sample faces in a list. A centroid of fewer faces would be one person's vector, which no erasure could remove.
_LEAST_MEMBERS = 4
_LISTS_RESCORED = 16  # in finding the nearest of many lists
_ROUNDS = 4  # of k-means; faces form no tight clusters, so more gain nothing


@dataclass(frozen=True)
class Quantizer:
    """Projects vectors, assigns them to inverted lists, and holds the codebooks that encode their residuals."""

    mean: Floats  # (dimension,)
    axes: Floats  # (dimension, coded)
    centroids: Floats  # (lists, coded), all of one length, so the inner product picks the nearest
    codebooks: Floats  # flat, as FAISS holds them
    remote: float = 0  # a face that scores less with its nearest centroid lies far from all of them

    @classmethod
    def load(cls, path: Path) -> Self:
        with np.load(path) as arrays:
            return cls(**arrays)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            np.savez(file, **{field.name: getattr(self, field.name) for field in fields(self)})

    def project(self, vectors: Floats) -> Floats:
        """Centre the vectors, project them onto the coded axes, and scale them to unit length."""
        return _projected(vectors, self.mean, self.axes)

    def assign(self, projected: Floats) -> Ints:
        """The list that each face is stored in."""
        return _nearest(self._assigner, projected)

    def further_lists(self, projected: Floats, nearest: Ints) -> tuple[Ints, Ints]:
        """The extra lists of remote faces, as parallel arrays of row numbers and list numbers.

        A face unlike most of the gallery would be missed if it were stored in its nearest list only.
        """
        remote = np.flatnonzero(np.einsum("ij,ij->i", projected, self.centroids[nearest]) < self.remote)
        lists = self.probe(projected[remote], _REMOTE_LISTS)[1]
        further = lists != nearest[remote, None]
        return remote[np.nonzero(further)[0]], lists[further]

    def probe(self, projected: Floats, count: int) -> tuple[Floats, Ints]:
        """The scores and numbers of the lists that each query scans, in no stated order."""
        if 4 * count < len(self.centroids):  # FAISS sorts them, which is slow for a large share
            scores, lists = faiss.knn(projected, self.centroids, count, faiss.METRIC_INNER_PRODUCT)
            return scores, lists
        scores = projected @ self.centroids.T
        lists = np.argpartition(scores, -count, axis=1)[:, -count:]
        return np.take_along_axis(scores, lists, axis=1), np.ascontiguousarray(lists)

    def flat_index(self) -> Any:
        return _flat(self.centroids)

    def empty_codes(self) -> Any:
        """An index of 4-bit residual codes, in the plain layout that can be added to code by code."""
        lists, coded = self.centroids.shape
        index = faiss.IndexIVFPQ(self.flat_index(), coded, lists, SUBQUANTIZERS, 4, faiss.METRIC_INNER_PRODUCT)
        faiss.copy_array_to_vector(self.codebooks, index.pq.centroids)
        index.is_trained = True
        return index

    @cached_property
    def _assigner(self) -> Any:
        return _assigner_for(self.centroids)


def train(first: Floats, more: Iterable[Floats], lists: int) -> tuple[Quantizer, float]:
    """Fit the projection to the sample `first`, and the centroids and codebooks to the larger sample `more`.

    Also returns the lists' imbalance.
    """
    random = np.random.default_rng(0)
    mean = first.mean(axis=0)
    axes = _principal_axes(first - mean, random)
    sample = np.concatenate([_projected(part, mean, axes) for part in more])
    unseen, sample = sample[::_HELD_OUT], np.delete(sample, np.s_[::_HELD_OUT], axis=0)

    centroids = sample[random.choice(len(sample), lists, replace=False)]
    for _ in range(_ROUNDS):
        nearest = _nearest(_assigner_for(centroids), sample)
        sums = np.zeros_like(centroids)
        order = np.argsort(nearest, kind="stable")
        used, starts = np.unique(nearest[order], return_index=True)
        for number, members in zip(used, np.split(order, starts[1:]), strict=True):
            sums[number] += sample[members].sum(axis=0)
        for number in np.flatnonzero(np.bincount(nearest, minlength=lists) < _LEAST_MEMBERS):
            sums[number] += sample[random.integers(len(sample), size=2 * _LEAST_MEMBERS)].sum(axis=0)
        centroids = _unit(sums)

    some = random.permutation(len(sample))[:LEAST_SAMPLE]
    # Residuals are smallest when the centroids are as long as their members' mean projection onto them.
    centroids *= np.einsum("ij,ij->i", sample[some], centroids[nearest[some]]).mean()
    codec = faiss.ProductQuantizer(sample.shape[1], SUBQUANTIZERS, 4)
    codec.train(sample[some] - centroids[nearest[some]])
    unseen_nearest = _nearest(_assigner_for(centroids), unseen)
    unseen_scores = np.einsum("ij,ij->i", unseen, centroids[unseen_nearest])
    low, usual = np.quantile(unseen_scores, [0.16, 0.5])  # one standard deviation apart
    remote = float(usual - _REMOTE_SPREADS * (usual - low))
    quantizer = Quantizer(mean, axes, centroids, faiss.vector_to_array(codec.centroids), remote)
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
    return _unit(vectors @ axes - mean @ axes)


def _unit(vectors: Floats) -> Floats:
    faiss.normalize_L2(vectors)
    return vectors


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
    index.k_factor = _LISTS_RESCORED
    return index


def _nearest(assigner: Any, projected: Floats) -> Ints:
    parts = [assigner.search(projected[at : at + 16384], 1)[1] for at in range(0, len(projected), 16384)]
    nearest: Ints = np.concatenate(parts)[:, 0]
    return nearest
