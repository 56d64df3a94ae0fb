"""The audit log: who searched, looked or erased, when, and which face ids that touched. It names no person or photo."""

import getpass
import logging
import os
import threading
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from index.objects.interface import Objects
from index.parallel import in_parts
from schemas.errors import GalleryError, MissingObjectError, StorageError
from schemas.results import FaceResult
from schemas.tables import AUDIT

PREFIX = "audit/"
_FULL_FILE = 16 << 20
_MERGED_AT_ONCE = 5000

logger = logging.getLogger(__name__)


class AuditLog:
    """Buffers audit records until `flush` writes them. It is safe to use from several threads."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._rows: list[dict[str, Any]] = []
        self._adding, self._writing = threading.Lock(), threading.Lock()

    @property
    def unwritten(self) -> int:
        return len(self._rows)

    def record(
        self, key: str, route: str, faces: Iterable[str], request: str | None = None, shown: bool = False
    ) -> None:
        row = {"time": datetime.now(UTC), "request": request or uuid.uuid4().hex, "key": key, "route": route}
        with self._adding:
            self._rows.append({**row, "faces": list(faces), "shown": shown})

    def flush(self) -> None:
        """Write the buffered rows as one file. Rows that cannot be written are kept for the next try."""
        with self._writing:
            if rows := self._rows[:]:
                _write(self._objects, f"{PREFIX}{rows[-1]['time']:%Y-%m-%d}", pa.Table.from_pylist(rows, AUDIT))
                with self._adding:
                    del self._rows[: len(rows)]


def audit_command(objects: Objects, command: str, faces: Iterable[str]) -> None:
    """Record a command under the user's name. A failed write only warns, so a read-only gallery still answers."""
    try:
        user = getpass.getuser()
    except KeyError, OSError:  # a container's user may have no name
        user = str(os.getuid())
    log = AuditLog(objects)
    log.record(f"user:{user}", command, faces)
    try:
        log.flush()
    except StorageError as error:
        logger.warning("This is not in the audit log. %s", error)


def matched(results: Iterable[FaceResult]) -> list[str]:
    """The ids of the faces that matched, each once."""
    return list({hit.face_id: None for result in results for hit in result.hits if hit.match})


def matched_since(objects: Objects, cutoff: datetime) -> Iterator[list[str]]:
    """The face ids that were matched since `cutoff`, a file at a time. Looking at a stored face is not seeing them."""
    for entry in list(objects.entries(PREFIX)):
        if entry.key >= f"{PREFIX}{cutoff:%Y-%m-%d}" and entry.key.endswith(".parquet"):
            rows = _read(objects, entry.key)
            rows = rows.filter(~rows["shown"].fill_null(False).to_numpy())
            recent = rows["faces"].filter(rows["time"].to_numpy() >= np.datetime64(cutoff.replace(tzinfo=None)))
            yield recent.combine_chunks().flatten().unique().to_pylist()


def merge_audit(objects: Objects) -> int:
    """Join each day's small files, and count them."""
    days = defaultdict(list)
    for entry in objects.entries(PREFIX):
        if entry.key.endswith(".parquet") and entry.size < _FULL_FILE:
            days[entry.key.rpartition("/")[0]].append(entry.key)
    merged = 0
    for day, keys in days.items():
        if len(keys) == 1:
            continue
        for part in in_parts(keys, _MERGED_AT_ONCE):
            with suppress(MissingObjectError):  # another cleanup has merged them
                rows = pa.concat_tables(_read(objects, key) for key in part).sort_by("time")
                # A merge that was killed leaves its rows in two files.
                _, firsts = np.unique(rows["request"].to_numpy(), return_index=True)
                _write(objects, day, rows.take(np.sort(firsts)))
                for key in part:
                    objects.delete(key)
                merged += len(part)
    return merged


def _write(objects: Objects, day: str, rows: pa.Table) -> None:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, compression="zstd")
    objects.put_new(f"{day}/{uuid.uuid4().hex}.parquet", sink.getvalue().to_pybytes())


def _read(objects: Objects, key: str) -> pa.Table:
    try:
        rows = pq.ParquetFile(pa.BufferReader(objects.get(key))).read()
        return pa.concat_tables([AUDIT.empty_table(), rows], promote_options="default")
    except pa.ArrowInvalid, OSError:
        raise GalleryError(f"{objects.uri}/{key} is damaged. Restore it from a backup, or delete it.") from None
