"""Checking vectors that users bring."""

from pathlib import Path

import numpy as np

from schemas.arrays import Floats
from schemas.errors import InputError

MAX_DIMENSION = 4096


def unit_vectors(values: np.ndarray, dimension: int, origin: object, numbers: np.ndarray | None = None) -> Floats:
    """Scale each row to unit length. `numbers` gives the rows' positions in `origin`, for messages."""
    if values.shape[1] != dimension:
        raise InputError(f"{origin} has vectors of {values.shape[1]} values, and the gallery's have {dimension}.")
    with np.errstate(over="ignore", invalid="ignore"):
        lengths = np.sqrt(np.einsum("ij,ij->i", values, values, dtype=np.float64))
    for bad, fault in ((~np.isfinite(lengths), "holds NaN or infinity"), (lengths == 0, "has zero length")):
        if bad.any():
            row = bad.argmax() if numbers is None else numbers[bad.argmax()]
            raise InputError(f"The vector in row {row} of {origin} (counting from 0) {fault}. Fix or drop that row.")
    lengths[np.abs(lengths - 1) < 1e-6] = 1  # so that a vector that goes round through `export` keeps its bits
    units = np.empty(values.shape, np.float32)
    np.divide(values, lengths[:, None], out=units, casting="same_kind")
    return units


def read_npy(path: Path, dimension: int) -> Floats:
    try:
        values = np.lib.format.open_memmap(path, mode="r")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, EOFError):
        raise InputError(f"{path} is not a whole .npy file of numbers. Write it with numpy.save.") from None
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiu":
        raise InputError(f"{path} holds {values.dtype} in shape {values.shape}. It needs one vector of numbers a row.")
    return unit_vectors(np.atleast_2d(values), dimension, path)
