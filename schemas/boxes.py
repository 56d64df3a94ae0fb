"""Boxes, each a row of x1, y1, x2, y2."""

import numpy as np

from schemas.arrays import Floats


def areas(boxes: Floats) -> Floats:
    sides = np.maximum(boxes[..., 2:] - boxes[..., :2], 0)
    area: Floats = sides[..., 0] * sides[..., 1]
    return area


def overlaps(a: Floats, b: Floats, of_smaller: bool = False) -> Floats:
    """(len(a), len(b)): the shared area as a share of the union, or of the smaller box."""
    sides = np.maximum(np.minimum(a[:, None, 2:], b[:, 2:]) - np.maximum(a[:, None, :2], b[:, :2]), 0)
    shared = sides[..., 0] * sides[..., 1]
    whole = np.minimum(areas(a)[:, None], areas(b)) if of_smaller else areas(a)[:, None] + areas(b) - shared
    share: Floats = np.divide(shared, np.maximum(whole, 1e-6), dtype=np.float32)
    return share
