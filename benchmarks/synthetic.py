"""Seeded face-like vectors: identity plus noise, with an uneven spectrum."""

import numpy as np

PHOTOS_A_PERSON = 4
BLOCK = 50_000  # faces; each block has its own seed and its own people, so data of any size can be streamed


class Faces:
    """Two photos of one person have a cosine of about 0.67, with a standard deviation of about 0.1."""

    def __init__(self, dimension, seed=0, photos=PHOTOS_A_PERSON):
        self.dimension, self.seed, self.photos = dimension, seed, photos
        rotation, _ = np.linalg.qr(np.random.default_rng(seed).standard_normal((dimension, dimension)))
        self._shape = (np.sqrt(self._variances())[:, None] * rotation).astype(np.float32)

    def block(self, number, size=BLOCK):
        """A gallery block's person numbers and vectors."""
        people = self._owners(number)[:size]
        vectors = self._photos(self._people(number)[people], np.random.default_rng([self.seed, 1, number]))
        return people + number * BLOCK, vectors

    def mated_probes(self, count, size=BLOCK, block=0):
        """New photos of people in the first `size` faces of a block. Every person is as likely as any other."""
        random = np.random.default_rng([self.seed, 2, block])
        people = random.integers(self._owners(block)[size - 1] + 1, size=count)
        return people + block * BLOCK, self._photos(self._people(block)[people], random)

    def strangers(self, count):
        return self._directions(count, np.random.default_rng([self.seed, 3]))

    def _variances(self):
        """As in trained embedders, variance falls slowly and then steeply: half of the axes hold 93% of it."""
        return 1 / (1 + (np.arange(self.dimension) / (0.33 * self.dimension)) ** 4) + 0.004

    def _owners(self, block):
        return np.arange(BLOCK) // self.photos

    def _people(self, block):
        return self._directions(self._owners(block)[-1] + 1, np.random.default_rng([self.seed, 0, block]))

    def _likeness(self, count, random):
        return np.clip(random.normal(0.825, 0.09, (count, 1)), 0.4, 0.97)

    def _photos(self, people, random):
        likeness = self._likeness(len(people), random).astype(np.float32)
        return unit(likeness * people + np.sqrt(1 - likeness**2) * self._directions(len(people), random))

    def _directions(self, count, random):
        return unit(random.standard_normal((count, self.dimension), np.float32) @ self._shape)


class Archive(Faces):
    """From one photo a person to thousands, with a mean of about 16 and a median of 4."""

    def _owners(self, block):
        sizes = np.random.default_rng([self.seed, 4, block]).lognormal(1.25, 1.75, BLOCK // 4)
        return np.repeat(np.arange(len(sizes)), np.ceil(sizes).clip(1, 5000).astype(int))[:BLOCK]


class Studio(Faces):
    """Another embedder on better photos: variance falls by a power law, and mates score 0.74 ± 0.06."""

    def _variances(self):
        return (np.arange(self.dimension) + 20.0) ** -0.8

    def _likeness(self, count, random):
        return random.beta(43, 7, (count, 1))


class Families(Faces):
    """Everybody has three relatives, most of them hardly alike and a few very much. Strangers are relatives too."""

    def strangers(self, count):
        random = np.random.default_rng([self.seed, 3])
        return self._photos(self._relatives(0, random.integers(BLOCK // 16, size=count), random), random)

    def _people(self, block):
        return self._relatives(block, np.arange(BLOCK // 4) // 4, np.random.default_rng([self.seed, 0, block]))

    def _relatives(self, block, families, random):
        its = np.random.default_rng([self.seed, 5, block])
        looks, shared = self._directions(BLOCK // 16, its), its.beta(2, 5, (BLOCK // 16, 1)).astype(np.float32)
        own = self._directions(len(families), random)
        return unit(np.sqrt(shared[families]) * looks[families] + np.sqrt(1 - shared[families]) * own)


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
