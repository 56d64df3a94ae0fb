"""Local files: writing one whole or not at all, its digest, and the system's errors as ours."""

import errno
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from schemas.errors import DeniedError, DiskFullError, MissingObjectError, StorageError


@contextmanager
def written_whole(path: Path, publish: Callable[[Path, Path], object] = os.replace) -> Iterator[Path]:
    """Yields a hidden name beside `path` to write to. If the block succeeds, `publish` gives the file its real name."""
    draft = path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        publish(draft, path)
    finally:
        if draft.is_file():
            draft.unlink()


def file_digest(path: Path) -> str:
    """The SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def file_errors(attempt: str) -> Iterator[None]:
    """Turn the system's errors into ours. `attempt` completes "Cannot ..."."""
    try:
        yield
    except OSError as error:
        message = f"Cannot {attempt}: {os.strerror(error.errno) if error.errno else error}."
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise MissingObjectError(message) from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Free some room; `facedex cleanup --grace 0s` deletes unused files."
            raise DiskFullError(f"{message}\n{advice}") from None
        raise (DeniedError if isinstance(error, PermissionError) else StorageError)(message) from None
