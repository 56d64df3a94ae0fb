"""Checking vectors that users bring."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

import numpy as np

from schemas.arrays import Floats
from schemas.errors import InputError, TooLargeError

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


def read_npy(path: Path, dimension: int | None) -> Floats:
    """The unit vectors in a .npy file. With no `dimension`, vectors of any length are accepted."""
    try:
        with _npy(path):
            return rows_of_vectors(np.lib.format.open_memmap(path, mode="r"), dimension, path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None


def parse_npy(data: bytes, dimension: int, most_rows: int) -> Floats:
    """The unit vectors in a request's .npy body. `numpy.load` would allocate whatever the header claims."""
    with _npy("The body"):
        file = io.BytesIO(data)
        np.lib.format.read_magic(file)
        shape, by_column, kind = np.lib.format.read_array_header_1_0(file)
        values = np.frombuffer(data, kind, offset=file.tell()).reshape(shape, order="F" if by_column else "C")
        if values.ndim == 2 and len(values) > most_rows:
            raise TooLargeError(f"A request takes up to {most_rows:,} vectors.")
        return rows_of_vectors(values, dimension, "The body")


def rows_of_vectors(values: np.ndarray, dimension: int | None, origin: object) -> Floats:
    """The unit vectors in an array of one or several. `origin` names the array in an error."""
    if values.ndim not in (1, 2) or values.dtype.kind not in "fiu":
        raise InputError(
            f"{origin} holds {values.dtype} in shape {values.shape}. It needs one vector of numbers a row."
        )
    return unit_vectors(np.atleast_2d(values), dimension or values.shape[-1], origin)


@contextmanager
def _npy(origin: object) -> Iterator[None]:
    try:
        yield
    except ValueError, EOFError, TypeError, SyntaxError, OverflowError, TokenError:
        raise InputError(f"{origin} is not a whole .npy file of numbers. Write it with numpy.save.") from None
