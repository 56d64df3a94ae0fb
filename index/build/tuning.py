"""Choosing how many lists and candidates a search takes, by measuring against exact search."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

from index.objects.blobs import local_blob
from index.parallel import MapFunction
from index.search.quantizer import Quantizer
from index.search.shard import OpenShard
from index.tables.parquet import vectors_of
from index.tables.sampling import sample_faces
from index.tables.view import View
from schemas.arrays import Floats, Ints
from schemas.log import Shard, Training, Tuning

_PROBES = 1000  # made-up second photos that are searched for
# The cosine between two photos of one person: LFW with MobileFaceNet gives about these.
_SECOND_PHOTO = NormalDist(0.65, 0.11)
# The shares of searches that may miss the exact best face, through the lists and through the codes.
_LIST_MISSES, _CODE_MISSES = 0.006, 0.001
_LEAST_CANDIDATES, _MOST_CANDIDATES = 32, 1024


def tune(view: View, training: Training, shards: list[Shard], run: MapFunction) -> Tuning:
    """The fewest lists and candidates with which nearly all probes find their exact best face, and the recall."""
    probes, weights = _second_photos(view)
    trial = _Trial(view, training, probes)
    by_shard = run(trial.exact_best, shards)
    scores, rows, list_ranks = map(np.array, zip(*by_shard, strict=True))  # each is (shards, probes)
    best_shard = scores.argmax(axis=0)
    winner = best_shard, np.arange(len(probes))

    lists = min(training.lists, _covering(list_ranks[winner], weights, _LIST_MISSES))
    tasks = [(shard, lists, np.where(best_shard == number, rows[number], -1)) for number, shard in enumerate(shards)]
    code_ranks = np.array(list(run(trial.code_ranks, tasks)))[winner]

    reached = list_ranks[winner] < lists
    needed = _covering(code_ranks[reached], weights[reached], _CODE_MISSES)
    candidates = int(np.clip(needed, _LEAST_CANDIDATES, _MOST_CANDIDATES))
    recall = float(weights[code_ranks < candidates].sum())
    faces = sum(shard.faces for shard in shards)
    return Tuning(probes=lists, candidates=candidates, recall=round(recall, 4), faces=faces)


@dataclass(frozen=True)
class _Trial:
    """The measurements of one shard. They run in the process that opens the shard."""

    view: View
    training: Training
    probes: Floats

    def exact_best(self, shard: Shard) -> tuple[Floats, Ints, Ints]:
        """Each probe's best score and row, and how many lists rank ahead of the list that holds that row."""
        opened, quantizer = self._open(shard)
        found = opened.search_exactly(self.probes, 1, self.view.dead)
        scores, rows = found.scores[:, 0], found.rows[:, 0]
        own = quantizer.assign(quantizer.project(opened.vectors(rows)))
        list_scores = quantizer.project(self.probes) @ quantizer.centroids.T
        own_scores = list_scores[np.arange(len(own)), own, None]
        return scores, rows, (list_scores > own_scores).sum(axis=1)

    def code_ranks(self, task: tuple[Shard, int, Ints]) -> Ints:
        """How many candidates come before each probe's wanted row, which is -1 if another shard holds it."""
        shard, lists, wanted = task
        opened, quantizer = self._open(shard)
        ranks = np.full(len(wanted), _MOST_CANDIDATES)
        here = wanted >= 0
        if here.any():
            projected = quantizer.project(self.probes[here])
            candidates = opened.candidates(projected, quantizer.probe(projected, lists), _MOST_CANDIDATES)
            found = candidates == wanted[here, None]
            ranks[here] = np.where(found.any(axis=1), found.argmax(axis=1), _MOST_CANDIDATES)
        return ranks

    def _open(self, shard: Shard) -> tuple[OpenShard, Quantizer]:
        opened = OpenShard(self.view.objects, shard, self.probes.shape[1])
        return opened, Quantizer.load(local_blob(self.view.objects, self.training.file))


def _second_photos(view: View) -> tuple[Floats, Floats]:
    """Made-up second photos of gallery faces, and the share of real searches that each stands for.

    Misses happen among the few probes that are far from their mate, so those are drawn more often and weigh less.
    """
    dimension = view.snapshot.recipe.dimension
    faces = np.concatenate([vectors_of(rows, dimension) for rows in sample_faces(view, 4 * _PROBES, ["embedding"])])
    random = np.random.default_rng(0)
    mean = faces.mean(axis=0)
    faces = faces - mean
    mates = faces[random.choice(len(faces), _PROBES)]
    noise = random.standard_normal((_PROBES, len(faces)), np.float32) @ faces  # has the gallery's spectrum
    lengths = np.linalg.norm(mates, axis=1, keepdims=True) + 1e-9
    # Make the noise orthogonal to each mate, and as long.
    noise -= (noise * mates).sum(axis=1, keepdims=True) * mates / lengths**2
    noise *= lengths / (np.linalg.norm(noise, axis=1, keepdims=True) + 1e-9)

    edges = np.linspace(0, 1, _PROBES + 1) ** 2.5  # quantiles, which lie densest at the weak end
    middles = (edges[:-1] + edges[1:]) / 2
    likeness = np.clip([[_SECOND_PHOTO.inv_cdf(share)] for share in middles], 0.1, 1)
    probes = mean + likeness * mates + np.sqrt(1 - likeness**2) * noise
    probes /= np.linalg.norm(probes, axis=1, keepdims=True)
    return probes.astype(np.float32), np.diff(edges).astype(np.float32)


def _covering(ranks: Ints, weights: Floats, misses: float) -> int:
    """The smallest count that exceeds all the ranks, except for a weighted share `misses` of them."""
    return int(np.quantile(ranks, 1 - misses, weights=weights, method="inverted_cdf")) + 1
