"""Seeded face-like vectors: identity plus noise, with an uneven spectrum."""

import numpy as np

PHOTOS_A_PERSON = 4
BLOCK = 50_000  # faces; each block has its own seed and its own people, so data of any size can be streamed


class Faces:
    """Two photos of one person have a cosine of about 0.67, with a standard deviation of about 0.1."""

    def __init__(self, dimension, seed=0):
        self.dimension, self.seed = dimension, seed
        # As in trained embedders, variance falls slowly and then steeply: half of the axes hold 93% of it.
        variance = 1 / (1 + (np.arange(dimension) / (0.33 * dimension)) ** 4) + 0.004
        rotation, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((dimension, dimension)))
        self._shape = (np.sqrt(variance)[:, None] * rotation).astype(np.float32)

    def block(self, number, size=BLOCK):
        """A gallery block's person numbers and vectors."""
        people = np.arange(size) // PHOTOS_A_PERSON
        vectors = self._photos(self._people(number)[people], np.random.default_rng([self.seed, 1, number]))
        return people + number * BLOCK, vectors

    def mated_probes(self, count, size=BLOCK):
        """New photos of people in the first `size` faces of the first block."""
        random = np.random.default_rng([self.seed, 2])
        people = random.integers(size // PHOTOS_A_PERSON, size=count)
        return people, self._photos(self._people(0)[people], random)

    def strangers(self, count):
        return self._directions(count, np.random.default_rng([self.seed, 3]))

    def _people(self, block):
        return self._directions(BLOCK // PHOTOS_A_PERSON, np.random.default_rng([self.seed, 0, block]))

    def _photos(self, people, random):
        likeness = np.clip(random.normal(0.825, 0.09, (len(people), 1)), 0.4, 0.97).astype(np.float32)
        return unit(likeness * people + np.sqrt(1 - likeness**2) * self._directions(len(people), random))

    def _directions(self, count, random):
        return unit(random.standard_normal((count, self.dimension), np.float32) @ self._shape)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
