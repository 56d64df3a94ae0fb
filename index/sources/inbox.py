"""Hints that photos have changed, kept in the gallery until an ingest has dealt with them."""

import json
import time
import uuid
from collections.abc import Iterable

from index.objects.interface import Objects
from schemas.errors import MissingObjectError

PREFIX = "inbox/"
_WAITING, _SET_ASIDE = f"{PREFIX}waiting-", f"{PREFIX}set-aside-"


def post(objects: Objects, photos: Iterable[str]) -> None:
    """Store one hint that names these photos, unless there are none."""
    if hints := sorted(set(photos)):
        objects.put(_new_key(_WAITING), json.dumps(hints).encode())


def take(objects: Objects, most: int) -> tuple[list[str], list[str]]:
    """Read the oldest hints until they name at least `most` photos.

    Returns the hints' keys, which the caller deletes afterwards, and the photos.
    """
    keys: list[str] = []
    photos: set[str] = set()
    for key in _keys(objects, _WAITING):
        try:
            photos.update(json.loads(objects.get(key)))
        except MissingObjectError:
            continue  # another ingest has dealt with it
        keys.append(key)
        if len(photos) >= most:
            break
    return keys, sorted(photos)


def is_empty(objects: Objects) -> bool:
    return not _keys(objects, _WAITING)


def backlog(objects: Objects) -> tuple[int, float]:
    """How many hints are waiting, and for how many seconds the oldest has."""
    keys = _keys(objects, _WAITING)
    posted = int(keys[0].removeprefix(_WAITING).partition("-")[0]) if keys else time.time_ns()
    return len(keys), round((time.time_ns() - posted) / 1e9, 1)


def set_aside(objects: Objects, message: bytes) -> str:
    """Store a message that cannot be parsed, and return its location."""
    key = _new_key(_SET_ASIDE)
    objects.put(key, message)
    return f"{objects.uri}/{key}"


def forget_set_aside(objects: Objects) -> None:
    for key in _keys(objects, _SET_ASIDE):
        objects.delete(key)


def _keys(objects: Objects, kind: str) -> list[str]:
    return sorted(entry.key for entry in objects.entries(PREFIX) if entry.key.startswith(kind))


def _new_key(kind: str) -> str:
    return f"{kind}{time.time_ns()}-{uuid.uuid4().hex[:8]}.json"
