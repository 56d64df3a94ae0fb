"""Finding crowds: places where the faces of many different people lie close together, as unreadable faces do.

This needs no pack and no list of the ways in which a photo can be poor. The difficulty is that one person's photos lie
close together too, and a person who was taken for a crowd would never match. They differ in shape. Around a person's
mean there is a core of their own faces, and then a gap. A crowd has no gap: the further out, the more faces.
"""

import math
from dataclasses import dataclass, replace

import numpy as np

from index.matching.strangers import stranger_bulk
from schemas.arrays import Floats, Ints, Mask
from schemas.readability import PoorRegions, likeness_to

MOST_FACES = 4096  # that are compared with each other

_MEMBERS = 10  # whose mean is a crowd's centre
_MOST_CROWDS = 48
_MOST_SHARED = 0.2  # of a crowd's members, that may be in an earlier crowd too
# Faces in the fringe for each face in the core. A group whose ratio lies between the two limits may be a person or a
# crowd: it then counts as one face, and the rest of its fringe may still form a crowd.
_FRINGE_OF_A_PERSON = 1.5  # at most
_FRINGE_OF_A_CROWD = 0.6  # at least
_PEOPLE_A_CROWD, _SURE_CROWD = 5, 40  # a crowd has the faces of five usual people, or 40 faces
# Scores, in standard deviations above the usual score between strangers:
_USUAL = 3.0  # a face that is no closer than this to a crowd gets no penalty
_FRINGE, _CORE = 4.2, 7.5  # where the fringe and the core begin
_CHANCE = 4.7  # hardly any face has ten strangers this close by chance
_LINK = 5.2  # two faces this close may show one person


@dataclass(frozen=True)
class _Sample:
    """The faces in which crowds are sought, and how strangers score among them."""

    vectors: Floats
    centre: float  # of atanh(score) between strangers
    spread: float

    @property
    def stranger_score(self) -> float:
        return math.tanh(self.centre)

    def score_at(self, deviations: float) -> float:
        """The score that lies this many standard deviations above the usual score between strangers."""
        return math.tanh(self.centre + deviations * self.spread)

    def likeness_at(self, deviations: float) -> float:
        """The same score, on a scale from 0 for strangers to 1 for identical vectors."""
        return (self.score_at(deviations) - self.stranger_score) / max(1e-6, 1 - self.stranger_score)

    def around(self, groups: Mask) -> tuple[Mask, Mask]:
        """Which faces are in the core, and which in the fringe, of the mean of each group. All are (groups, faces)."""
        sums = groups.astype(np.float32) @ self.vectors
        sizes = np.maximum(1, groups.sum(axis=1, keepdims=True), dtype=np.float32)
        means = sums / sizes
        weights, offsets = likeness_to(means, self.stranger_score)
        likeness = weights @ self.vectors.T - offsets[:, None]
        cores = likeness >= self.likeness_at(_CORE)
        return cores, (likeness >= self.likeness_at(_FRINGE)) & ~cores


def find_crowds(vectors: Floats, labels: Ints, pack: PoorRegions | None) -> PoorRegions | None:
    """The poor regions around the crowds among these faces, or None if there is no crowd.

    `labels` numbers the identities, with -1 for none.
    """
    if len(vectors) <= 2 * _MEMBERS:
        return None
    bulk = stranger_bulk(vectors, labels)
    poorness = pack.likeness(vectors) if pack else np.zeros(len(vectors), np.float32)
    # Of a large sample, half are the faces that the pack doubts most, and the rest are chosen by chance.
    order = np.random.default_rng(0).permutation(len(vectors))
    doubted = order[np.argsort(-poorness[order], kind="stable")][: MOST_FACES // 2]
    chosen = np.concatenate([doubted, order[~np.isin(order, doubted)]])[:MOST_FACES]
    sample = _Sample(vectors[chosen], *bulk)

    centres = _centres(sample, labels[chosen], pack)
    if not len(centres):
        return None
    regions = PoorRegions(
        *likeness_to(centres, sample.stranger_score),
        stranger_score=sample.stranger_score,
        usual=sample.likeness_at(_USUAL),
        limit=sample.likeness_at(_CORE),
    )
    # Whatever the embedder, most of the faces that it reads well should go without a penalty.
    readable = vectors[poorness <= pack.usual] if pack else vectors
    common = np.quantile(regions.likeness(readable), 0.85 if pack else 0.5) if len(readable) else 0
    return replace(regions, usual=max(regions.usual, float(common)))


def _centres(sample: _Sample, labels: Ints, pack: PoorRegions | None) -> Floats:
    """The mean vector of each crowd, the tightest first."""
    scores = sample.vectors @ sample.vectors.T
    linked = scores >= sample.score_at(_LINK)
    counted = _one_face_a_person(sample, linked, labels)
    rows = np.flatnonzero(counted)
    if len(rows) <= _MEMBERS:
        return sample.vectors[:0]
    # Each face proposes a crowd: itself and its nearest neighbours.
    members = rows[np.argpartition(scores[np.ix_(rows, rows)], -_MEMBERS, axis=1)[:, -_MEMBERS:]]
    means = sample.vectors[members].mean(axis=1)
    pair_scores = ((means**2).sum(axis=1) * _MEMBERS - 1) / (_MEMBERS - 1)  # the mean score between two members

    # A face's neighbours are chosen for their likeness to it, so by chance alone their likeness to each other is the
    # square of that.
    chance = sample.likeness_at(_CHANCE)
    with_first = 2 / _MEMBERS  # the share of pairs that include the proposing face
    by_chance = with_first * chance + (1 - with_first) * chance**2
    tight = np.flatnonzero(pair_scores > sample.stranger_score + (1 - sample.stranger_score) * by_chance)
    tight = tight[np.argsort(-pair_scores[tight], kind="stable")]
    if pack:
        tight = tight[_likeness_of_means(pack, means[tight]) > pack.usual]

    # Ten odd photos of a person who has hundreds lie close together too. So each group is widened to all the faces
    # near it, which show its true shape.
    groups = np.zeros((len(tight), len(sample.vectors)), bool)
    np.put_along_axis(groups, members[tight], True, axis=1)
    cores, fringes = sample.around(groups)
    cores, fringes = sample.around(cores | fringes)
    is_crowd = fringes.sum(axis=1) > _FRINGE_OF_A_CROWD * cores.sum(axis=1)
    # A person with many weak photos has no gap either. So where people usually have several photos, a crowd must be
    # much larger than a person is, unless labels show that it holds many people.
    near = (cores | fringes) & counted
    least = min(_SURE_CROWD, _PEOPLE_A_CROWD * np.median(linked.sum(axis=1)))
    is_crowd &= (near.sum(axis=1) >= least) | ((near & (labels >= 0)).sum(axis=1) >= _MEMBERS)

    found: list[int] = []
    taken = np.zeros(len(sample.vectors), bool)
    for candidate in tight[is_crowd]:
        if len(found) < _MOST_CROWDS and taken[members[candidate]].mean() <= _MOST_SHARED:
            taken[members[candidate]] = True
            found.append(candidate)
    centres: Floats = means[found]
    return centres


def _one_face_a_person(sample: _Sample, linked: Mask, labels: Ints) -> Mask:
    """A mask that keeps only one face of each identity, and of each group that has the shape of a person."""
    cores, fringes = sample.around(linked[linked.sum(axis=1) > 1])
    people = cores[cores.any(axis=1) & (fringes.sum(axis=1) <= _FRINGE_OF_A_PERSON * cores.sum(axis=1))]
    kept: Mask = ~people.any(axis=0)
    kept[people.argmax(axis=1)] = True
    labelled = np.flatnonzero(kept & (labels >= 0))
    kept[labelled] = False
    _, first_of_identity = np.unique(labels[labelled], return_index=True)
    kept[labelled[first_of_identity]] = True
    return kept


def _likeness_of_means(pack: PoorRegions, means: Floats) -> Floats:
    """A mean is shorter than a face, so its likeness is scaled up to that of a face in the same direction."""
    own_part = np.maximum((means**2).sum(axis=1) - pack.stranger_score, 1e-3)
    likeness: Floats = pack.likeness(means) * np.sqrt((1 - pack.stranger_score) / own_part)
    return likeness
