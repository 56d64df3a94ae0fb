"""Local files: atomic writes, digests, and the translation of OS errors into facedex's errors."""

import errno
import hashlib
import os
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from schemas.errors import DeniedError, DiskFullError, MissingObjectError, StorageError


@contextmanager
def written_whole(
    path: Path, publish: Callable[[Path, Path], object] = os.replace, *, draft: Path | None = None
) -> Iterator[Path]:
    """Write a file atomically. Yields a draft path to write to, which `publish` turns into `path` on success.

    The draft is a unique hidden name beside `path`, unless the caller gives one. It is removed on the way out.
    """
    draft = draft or path.with_name(f".{uuid.uuid4().hex}.draft")
    try:
        yield draft
        publish(draft, path)
    finally:
        if draft.is_file():
            draft.unlink(missing_ok=True)


def file_digest(path: Path) -> str:
    """The SHA-256, in hexadecimal."""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def file_errors(attempt: str) -> Iterator[None]:
    """Turn an OSError into the matching StorageError. `attempt` completes the message "Cannot ..."."""
    try:
        yield
    except OSError as error:
        message = f"Cannot {attempt}: {os.strerror(error.errno) if error.errno else error}."
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            raise MissingObjectError(message) from None
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            advice = "Free some room; `facedex cleanup --grace 0s` deletes unused files."
            raise DiskFullError(f"{message}\n{advice}") from None
        if isinstance(error, PermissionError):
            raise DeniedError(message) from None
        raise StorageError(message) from None
