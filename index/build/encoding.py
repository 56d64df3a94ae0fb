"""A shard's codes: one or more for each template, and one for each face that its template would not lead to."""

from statistics import NormalDist
from typing import Any, NamedTuple

import faiss
import numpy as np

from index.search.quantizer import Quantizer, imbalance
from index.search.shard import Stored
from index.search.sizing import reach
from index.tables.keys import rows_in
from schemas.arrays import Floats, Ints, Mask

HEAVY = 16  # faces; a template of so many is stored in several lists
_FACES_AT_ONCE = 1 << 12
_ROUNDING = 0.01
_MOST_OUTLIERS = 1 << 15  # of a shard; a probe that is an outlier itself is compared with them all
_SOME_LISTS = 256
_DOUBTFUL = 2  # of those, that score above a face's own list; at the reach, 16 would
_RIVALS = 2  # strangers' codes in the whole shard that may be expected to score above a face's own code


class Encoded(NamedTuple):
    codes: bytes
    imbalance: float  # of the lists
    outliers: Ints  # rows, in order


def encoded(shard: Stored, quantizer: Quantizer) -> Encoded:
    codes, templates = quantizer.empty_codes(), shard.templates()
    deviations = NormalDist().inv_cdf(1 - _RIVALS / max(len(templates), shard.size // 8, 100))
    oddness = np.zeros(shard.size, np.float32)
    for vectors, numbers in shard.blocks(templates):
        firsts, counts = shard.spans(numbers)
        projected, oddness[firsts] = quantizer.project_with_outliers(vectors)
        lists, recalled = _add(codes, quantizer, projected, numbers, counts >= HEAVY)
        several = np.flatnonzero(counts > 1)
        rows, owners = rows_in(firsts[several], counts[several]), np.repeat(several, counts[several])
        for at in range(0, len(rows), _FACES_AT_ONCE):
            part, its = rows[at : at + _FACES_AT_ONCE], owners[at : at + _FACES_AT_ONCE]
            faces, oddness[part] = quantizer.project_with_outliers(plain := shard.vectors(part))
            astray = _astray(quantizer, faces, lists[its], recalled, its, deviations)
            # Such a face's code leads to its template, and so to all its person's faces, unless that would stay shut.
            is_shut = np.vecdot(plain, vectors[its]) < quantizer.sure_score + _ROUNDING
            if (astray := astray | is_shut).any():
                targets = np.where(is_shut, part, numbers[its])[astray]
                _add(codes, quantizer, faces[astray], targets, np.zeros(len(targets), bool))
    fast_scan = faiss.IndexIVFPQFastScan(codes)
    fast_scan.quantizer.reset()  # the centroids are stored once, in the training
    sizes = np.array([codes.get_list_size(number) for number in range(codes.nlist)])
    outliers = np.flatnonzero(oddness > 0)
    outliers = np.sort(outliers[np.argsort(-oddness[outliers])[:_MOST_OUTLIERS]])
    return Encoded(faiss.serialize_index(fast_scan).tobytes(), imbalance(sizes), outliers)


def _add(codes: Any, quantizer: Quantizer, projected: Floats, numbers: Ints, heavy: Mask) -> tuple[Ints, Floats]:
    """Add these records' codes. Returns each record's lists, and for each of those the vector that its code gives."""
    lists = quantizer.lists_of(projected, heavy)
    is_new = lists != lists[:, :1]
    is_new[:, 0] = True
    owners, chosen = np.nonzero(is_new)[0], lists[is_new]
    residuals = codes.pq.compute_codes(projected[owners] - quantizer.centroids[chosen])
    # A stand-alone code starts with its list's number, low byte first.
    prefixes = chosen.astype("<i8").view(np.uint8).reshape(-1, 8)[:, : codes.coarse_code_size()]
    codes.add_sa_codes(np.hstack([prefixes, residuals]), numbers[owners])
    recalled = np.zeros((*lists.shape, projected.shape[1]), np.float32)
    recalled[is_new] = quantizer.centroids[chosen] + codes.pq.decode(residuals)
    return lists, recalled


def _astray(
    quantizer: Quantizer, faces: Floats, lists: Ints, recalled: Floats, owners: Ints, deviations: float
) -> Mask:
    """Which faces a search might not find through their templates: their lists rank too low, or their codes do."""
    list_scores = np.matvec(quantizer.centroids[lists], faces)
    nearest = list_scores.argmax(axis=1)
    own_score, own_code = list_scores.max(axis=1), recalled[owners, nearest]
    # Centroids point in the directions that strangers' codes do, so they show how those score.
    some = quantizer.centroids[:_SOME_LISTS]
    others = faces @ some.T
    rival_score = (others.mean(axis=1) + deviations * others.std(axis=1)) / np.linalg.norm(some[0])
    astray: Mask = np.vecdot(faces, own_code) < rival_score * np.linalg.norm(own_code, axis=1)
    doubtful = np.count_nonzero(others > own_score[:, None], axis=1) >= _DOUBTFUL
    astray[doubtful] |= quantizer.ranks(faces[doubtful], own_score[doubtful]) >= reach(len(quantizer.centroids))
    return astray
