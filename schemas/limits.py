"""The largest photo file, which is checked before a file is read as well as before it is decoded."""

from schemas.errors import PhotoError
from schemas.options import Failure

MAX_PHOTO_BYTES = 512 << 20


def check_size(size: int) -> None:
    if size > MAX_PHOTO_BYTES:
        raise PhotoError(Failure.TOO_LARGE, f"{size:,} bytes, and the limit is {MAX_PHOTO_BYTES:,}")
