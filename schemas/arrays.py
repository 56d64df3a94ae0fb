"""The arrays that carry bulk data: names for their types, and the scaling that makes vectors comparable."""

import numpy as np
from numpy.typing import NDArray

FaceIds = NDArray[np.bytes_]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Pixels = NDArray[np.uint8]


def unit(vectors: Floats) -> Floats:
    """The vectors at length 1. A zero vector stays as it is."""
    scaled: Floats = vectors / (np.sqrt(np.vecdot(vectors, vectors))[:, None] + np.float32(1e-9))
    return scaled
