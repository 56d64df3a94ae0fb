"""Templates: the mean of some faces of one person, whose rows lie together in a shard.

A face on its own is its own template. The record of any other holds the span of its faces in place of a serial.
"""

import numpy as np

from schemas.arrays import Floats, Ints

_COUNT_BITS = 32


def packed_spans(firsts: Ints, counts: Ints) -> Ints:
    """Each first row and count as one negative number, which no serial is."""
    return ~(firsts << _COUNT_BITS | counts)


def unpacked_spans(packed: Ints) -> tuple[Ints, Ints]:
    return ~packed >> _COUNT_BITS, ~packed & (1 << _COUNT_BITS) - 1


def sums_by(labels: Ints, vectors: Floats, count: int) -> Floats:
    """The sum of the vectors with each label from 0 up to `count`."""
    from scipy.sparse import csr_array  # which a search need not load

    choice = csr_array((np.ones(len(labels), np.float32), (labels, np.arange(len(labels)))), (count, len(labels)))
    sums: Floats = choice @ vectors
    return sums
