"""Names for the arrays that carry bulk data."""

import numpy as np
from numpy.typing import NDArray

FaceIds = NDArray[np.bytes_]
Floats = NDArray[np.float32]
Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]
Pixels = NDArray[np.uint8]
