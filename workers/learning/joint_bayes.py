"""The Joint Bayesian model: a face is an identity plus a variation, both Gaussian."""

from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from schemas.arrays import Floats, Ints

FILE = "joint_bayes.npz"
_ROUNDS = 30


class Head(NamedTuple):
    """A mapping after a network: `(unit vector - mean) @ matrix`."""

    mean: np.ndarray
    matrix: np.ndarray


@dataclass(frozen=True)
class JointBayes:
    mean: np.ndarray
    identity: np.ndarray  # the covariance between people
    variation: np.ndarray  # the covariance among one person's faces

    @classmethod
    def fit(cls, vectors: Floats, labels: Ints) -> Self:
        """Fit by EM. Both covariances are shrunk towards isotropy, with the weight of one example per dimension."""
        labels = np.unique(labels, return_inverse=True)[1]
        counts, dimension = np.bincount(labels), vectors.shape[1]
        mean = np.average(vectors, axis=0, weights=1 / counts[labels]).astype(float)
        centred = vectors - mean
        averages = np.zeros((len(counts), dimension))
        np.add.at(averages, labels, centred / counts[labels, None])
        about_averages = (centred - averages[labels]).T @ (centred - averages[labels])

        def shrunk(scatter: np.ndarray, count: int) -> np.ndarray:
            covariance: np.ndarray = (scatter + np.eye(dimension) * scatter.trace() / count) / (count + dimension)
            return covariance

        identity = shrunk(averages.T @ averages, len(counts))
        variation = shrunk(about_averages + 1e-9 * np.eye(dimension), max(1, len(vectors) - len(counts)))
        for _ in range(_ROUNDS):
            of_identities, of_faces = np.zeros_like(identity), about_averages.copy()
            for count in np.unique(counts):
                seen = averages[counts == count]
                gain = np.linalg.solve(identity + variation / count, identity)
                likely = seen @ gain  # the posterior mean of each identity
                doubt = len(seen) * (identity - identity @ gain)  # the sum of their posterior covariances
                of_identities += likely.T @ likely + doubt
                of_faces += count * ((seen - likely).T @ (seen - likely) + doubt)
            identity, variation = shrunk(of_identities, len(counts)), shrunk(of_faces, len(vectors))
        return cls(mean, identity, variation)

    @classmethod
    def of_pack(cls, location: str) -> Self | None:
        if not Path(location, FILE).is_file():
            return None
        with np.load(Path(location, FILE)) as arrays:
            return cls(**arrays)

    def save(self, folder: Path) -> None:
        np.savez(folder / FILE, **asdict(self))

    @property
    def head(self) -> Head:
        """Whitens the variation, and weighs each axis as the likelihood ratio does."""
        axes, ratios = self._diagonal
        return Head(self.mean, axes * np.sqrt(ratios / (1 + 2 * ratios)))

    def ratio(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """The log-likelihood ratio, for each pair of rows, of being the same person against being two people."""
        axes, r = self._diagonal
        a, b = (a - self.mean) @ axes, (b - self.mean) @ axes
        terms = r / (1 + 2 * r) * (a * b - r / (1 + r) * (a * a + b * b) / 2) + np.log(1 + r) - np.log(1 + 2 * r) / 2
        total: np.ndarray = terms.sum(axis=1)
        return total

    def before_head(self, units: np.ndarray) -> np.ndarray:
        """Invert the head. The network's own vectors had unit length too, which recovers the lost scale."""
        ways = units @ np.linalg.inv(self.head.matrix)
        ways /= np.linalg.norm(ways, axis=1, keepdims=True) + 1e-30
        along = ways @ self.mean
        vectors: np.ndarray = self.mean + ways * (np.sqrt(along**2 + 1 - self.mean @ self.mean) - along)[:, None]
        return vectors

    @cached_property
    def _diagonal(self) -> tuple[np.ndarray, np.ndarray]:
        """Axes along which the variation's variance is 1, and the identity's variance along each."""
        whitening = np.linalg.inv(np.linalg.cholesky(self.variation)).T
        ratios, turn = np.linalg.eigh(whitening.T @ self.identity @ whitening)
        return whitening @ turn, ratios
