"""Reading a photo that a user or the gallery names."""

import os
from pathlib import Path

from index.objects.interface import Objects
from index.objects.opening import open_objects
from index.tables.keys import content_hash, keys_of
from index.tables.view import View
from schemas.errors import PhotoError, StorageError
from schemas.limits import check_size
from schemas.options import Failure
from schemas.tables import UPLOADED


def read_photo(photo: str) -> bytes | PhotoError:
    """The bytes at a path or S3 URI. If they cannot be read, the PhotoError is returned and not raised."""
    try:
        if photo.startswith("s3://"):
            bucket, key = _in_bucket(photo)
            return bucket.get(key)
        path = Path(photo).expanduser()
        check_size(path.stat().st_size)
        return path.read_bytes()
    except PhotoError as error:
        return error
    except (OSError, StorageError) as error:
        return PhotoError(Failure.UNREADABLE, getattr(error, "strerror", None) or str(error))


def stored_photo(view: View, photo: str, content: str | None) -> bytes | None:
    """The bytes that the gallery's photo had when it was ingested. None if they have changed or cannot be read.

    `content` is from the photo's row. An imported row has none, and is never opened, since it can name any path.
    """
    if not content:
        return None
    if photo.startswith(UPLOADED):
        found = view.lookup("uploads", keys_of([photo]))["data"].to_pylist()
    else:
        found = [read_photo(photo)]
    return next((data for data in found if isinstance(data, bytes) and content_hash(data) == content), None)


def photo_exists(photo: str) -> bool:
    if not photo.startswith("s3://"):
        return os.path.isfile(photo)
    bucket, key = _in_bucket(photo)
    return bucket.stat(key) is not None


def _in_bucket(photo: str) -> tuple[Objects, str]:
    bucket, _, key = photo.removeprefix("s3://").partition("/")
    return open_objects(f"s3://{bucket}"), key
