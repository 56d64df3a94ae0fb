"""Keys, which order every table, and face ids."""

import hashlib
import itertools
import re
import secrets
from collections.abc import Iterable, Sequence

import numpy as np

from schemas.arrays import FaceIds, Ints, Mask

KEY_SPACE = 1 << 63  # keys are not negative, so every Parquet reader orders them alike

# The log records only the top 16 bits of a file's keys: enough to skip files, too little to confirm a name.
BUCKET_SHIFT = 47


def key_of(text: str) -> int:
    """A 63-bit hash of the text. Keys can collide, so a look-up always compares the text too."""
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:8]) >> 1


def keys_of(texts: Iterable[str]) -> Ints:
    return np.fromiter(map(key_of, texts), np.int64)


def key_ranges(parts: int, start: int = 0, stop: int = KEY_SPACE) -> list[range]:
    """Split a range of keys evenly. Keys are hashes, so the parts hold equal shares of a table's rows."""
    bounds = [start + (stop - start) * part // parts for part in range(parts + 1)]
    return list(itertools.starmap(range, itertools.pairwise(bounds)))


def content_hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def face_id(photo: str, key: int, evidence: bytes) -> str:
    """A 128-bit id in hexadecimal. Its first half is the photo's key, so the order of keys also finds a face."""
    return f"{key:016x}{hashlib.sha256(photo.encode() + evidence).hexdigest()[:16]}"


def photo_key(face: str) -> int:
    """The photo's key within a face id. For a malformed id it is -1, which no photo has."""
    return int(face[:16], 16) if re.fullmatch("[0-7][0-9a-f]{31}", face) else -1


def distinct(*parts: Ints) -> Ints:
    """The sorted unique values of all the arrays. `np.unique` hashes first, which is many times slower than sorting."""
    ordered = np.sort(np.concatenate([np.empty(0, np.int64), *parts]))
    differs_from_previous = np.diff(ordered, prepend=ordered[:1] - 1) != 0
    return ordered.compress(differs_from_previous)


def among(values: Ints, ordered: Ints) -> Mask:
    """Which `values` are in the sorted array `ordered`. Unlike `np.isin`, this neither sorts nor scans `ordered`."""
    if not len(ordered):
        return np.zeros(values.shape, bool)
    found: Mask = ordered.take(np.searchsorted(ordered, values), mode="clip") == values
    return found


def places_of(keys: Ints, ordered: Ints) -> Ints:
    """Every place in the sorted array `ordered` that holds one of the sorted, distinct `keys`.

    Unlike `among(ordered, keys)`, this takes time for each key and not for each place.
    """
    if not len(ordered):
        return np.empty(0, np.int64)
    keys = keys[np.searchsorted(keys, ordered[0]) : np.searchsorted(keys, ordered[-1], "right")]
    firsts = np.searchsorted(ordered, keys)
    found = ordered[firsts] == keys
    return rows_in(firsts[found], np.searchsorted(ordered, keys[found], "right") - firsts[found])


def rows_in(firsts: Ints, counts: Ints) -> Ints:
    """The rows of all these spans, one span after another."""
    ends = np.cumsum(counts)
    rows: Ints = np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1] if len(ends) else 0)
    return rows


def id_bytes(faces: Sequence[str]) -> FaceIds:
    """Face ids as 16 bytes each, which sort as the ids do."""
    return np.frombuffer(bytes.fromhex("".join(faces)), "S16")


def photo_keys(faces: Sequence[str]) -> Ints:
    """The photo's key within each of these stored face ids."""
    return id_bytes(faces).view(">i8")[::2].astype(np.int64)


def person_text(person: int) -> str:
    """A person's id as users see it."""
    return f"{person:016x}"


def new_id() -> int:
    """For a group or a person. It is random, so it says nothing of the faces, and is never 0."""
    return secrets.randbits(63) or 1
