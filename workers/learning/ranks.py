"""Where each probe's own person ranks among everyone else."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from index.matching.calibration import SAMPLE, measure
from index.matching.matcher import raised
from index.matching.strangers import fit_strangers
from index.matching.thresholds import score_at
from schemas.arrays import Floats, Ints, Mask, unit
from schemas.log import Model
from schemas.readability import PoorRegions, Readability
from workers.learning.embedding import MainFaces

_BLOCK = 4096  # faces compared with all probes at a time
_USUAL_FPIR = 0.01
_DROP_RATE = 0.001  # of distractors that are dropped though they are strangers


@dataclass(frozen=True)
class Distractors:
    rows: Ints  # of the photos that they come from
    vectors: Floats
    synthetic: int  # how many more to draw from a Gaussian with the real faces' mean and covariance
    dropped: int
    real: Floats  # all faces at hand
    people: int  # the number of people in `real`

    @classmethod
    def among(cls, faces: MainFaces, first: int, people: Ints, wanted: int | None, drop_mates: bool) -> Self:
        """Take the rows from `first` on as distractors. The earlier rows are the faces that `people` numbers."""
        rows = first + np.flatnonzero(faces.found[first:])
        synthetic, count = max(0, (wanted or 0) - len(rows)), len(rows)
        known = faces.found[:first]
        if drop_mates and count and (fitted := fit_strangers(faces.vectors[:first][known], people[known])):
            threshold = score_at(fitted, _DROP_RATE, int(known.sum()))
            blocks = np.array_split(faces.vectors[rows], 1 + count // _BLOCK)
            best_scores = np.concatenate([(block @ faces.vectors[:first].T).max(axis=1) for block in blocks])
            rows = rows[best_scores < threshold]
        return cls(
            rows,
            faces.vectors[rows],
            synthetic,
            count - len(rows),
            faces.vectors[faces.found],
            len(np.unique(people)) + count,
        )

    def blocks(self) -> Iterator[Floats]:
        yield from (self.vectors[at : at + _BLOCK] for at in range(0, len(self.vectors), _BLOCK))
        if self.synthetic:
            mean = self.real.mean(axis=0)
            # A few people span a few directions, in which made-up faces would be unfairly close to them.
            covariance, dimension = np.cov(self.real.T), len(mean)
            trust = self.people / (self.people + 4 * dimension)
            shape = np.linalg.cholesky(
                trust * covariance + (1 - trust) * np.eye(dimension) * covariance.trace() / dimension
            )
            random = np.random.default_rng(0)
            for at in range(0, self.synthetic, _BLOCK):
                noise = random.standard_normal((min(_BLOCK, self.synthetic - at), dimension), np.float32)
                yield unit((mean + noise @ shape.T).astype(np.float32))


@dataclass(frozen=True)
class Watchlist:
    """The enrolled faces and the real distractors, with `match` decided as a gallery of them would decide it."""

    vectors: Floats  # the enrolled first; zero where no face was found
    threshold: float
    readability: Readability

    @classmethod
    def of(cls, mates: Floats, distractors: Distractors, model: Model, pack: PoorRegions) -> Self:
        vectors = np.concatenate([mates, distractors.vectors])
        found = np.flatnonzero(vectors.any(axis=1))
        calibration, readability = measure(vectors[found[:SAMPLE]], found[:SAMPLE], model, pack)
        return cls(vectors, score_at(calibration, _USUAL_FPIR, len(found)), readability)

    def matches_others(self, probes: Floats, own: Ints) -> Mask:
        """Whether each probe would match anyone if its own person, at row `own`, were not enrolled."""
        matched, probe_penalties = np.zeros(len(probes), bool), self.readability.penalties(probes)
        for first in range(0, len(self.vectors), _BLOCK):
            block = self.vectors[first : first + _BLOCK]
            needed = raised(self.threshold, probe_penalties[:, None] + self.readability.penalties(block))
            others = own[:, None] != first + np.arange(len(block))
            matched |= ((probes @ block.T >= needed) & others).any(axis=1)
        return matched


class Ranks(NamedTuple):
    rank: np.ndarray  # from 1; infinite if the probe's face or its mate's was missed
    mate_score: Floats
    other_score: Floats  # the best of anyone else: what the probe would score as a stranger
    other: Ints  # who that was, counting through the mates and then the distractors


def rank_probes(probes: Floats, own: Ints, mates: Floats, distractors: Distractors) -> Ranks:
    lines = np.arange(len(probes))
    mate_score = np.einsum("ij,ij->i", probes, mates[own])
    rank = np.where(probes.any(axis=1) & mates[own].any(axis=1), 1.0, np.inf)
    other_score, other = np.full(len(probes), -np.inf, np.float32), np.zeros(len(probes), np.int64)
    first = 0
    mate_blocks = (mates[at : at + _BLOCK] for at in range(0, len(mates), _BLOCK))
    for block in itertools.chain(mate_blocks, distractors.blocks()):
        scores = probes @ block.T
        here = (own >= first) & (own < first + len(block))
        scores[lines[here], own[here] - first] = -np.inf
        rank += (scores >= mate_score[:, None]).sum(axis=1)
        best = scores.argmax(axis=1)
        better = scores[lines, best] > other_score
        other_score[better], other[better] = scores[lines, best][better], first + best[better]
        first += len(block)
    return Ranks(rank, mate_score, other_score, other)
