"""Editing photos as records: load some, change them in place, and ask for the edit that this amounts to."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime

import numpy as np
import pyarrow as pa

from index.tables import copies
from index.tables.keys import key_of, keys_of, photo_key
from index.tables.records import PhotoRecord, Row, rows_of
from index.tables.segments import PAIRS, Edit
from index.tables.view import View
from schemas.log import TableName
from schemas.tables import SCHEMAS


class Draft:
    """A photo has at most one live record and one deleted record."""

    def __init__(self, view: View) -> None:
        self.view = view
        self.erases = False
        self._stored: dict[int, tuple[TableName, Row]] = {}  # by serial, as they were read
        self._records: dict[int, list[PhotoRecord]] = {}  # by key
        self._notes: dict[TableName, dict[int, list[Row]]] = {"markers": {}, "aliases": {}}
        self._contents: set[int] = set()

    def records(self, keys: Iterable[int]) -> list[PhotoRecord]:
        """Those with these keys, live or deleted. Asking for many at once takes the same reads as for one."""
        keys = list(dict.fromkeys(map(int, keys)))
        unread = [key for key in keys if key not in self._records]
        self._records.update((key, []) for key in unread)
        for photos, faces in PAIRS if unread else ():
            rows = self.view.lookup(photos, np.array(unread))
            found = {row["photo"]: PhotoRecord(row) for row in self._held(photos, rows)}
            for face in self._held(faces, self.view.faces_of(rows, faces)) if found else ():
                found[face["photo"]].faces.append(face)
            for record in found.values():
                self._records[record.row["key"]].append(record)
        return [record for key in keys for record in self._records[key]]

    def presume_absent(self, keys: Iterable[int]) -> None:
        """Save the reads for photos that the view is known not to have."""
        self._records.update((int(key), []) for key in keys)

    def record(self, photo: str, deleted: bool = False) -> PhotoRecord | None:
        return next(
            (each for each in self.records([key_of(photo)]) if (each.photo, each.deleted) == (photo, deleted)), None
        )

    def with_content(self, contents: Iterable[str]) -> list[PhotoRecord]:
        wanted = set(contents)
        return [record for record in self.records(self.view.linked(wanted)) if record.row.get("content") in wanted]

    def with_name(self, name: str) -> list[PhotoRecord]:
        """Those that have this label, or a face of this identity."""
        found = self.records(self.view.linked([name]))
        return [each for each in found if name in (each.label, *(face["identity"] for face in each.faces))]

    def faces(self, ids: Iterable[str]) -> list[tuple[PhotoRecord, Row]]:
        wanted = dict.fromkeys(ids)
        records = self.records(map(photo_key, wanted))
        return [(record, face) for record in records for face in record.faces if face["face_id"] in wanted]

    def with_copies(self, faces: Iterable[Row]) -> list[tuple[PhotoRecord, Row]]:
        """Every member of the groups that these faces are in."""
        ids = {relative for face in faces for relative in copies.relatives(face)}
        return self.faces(ids | {relative for _, face in self.faces(ids) for relative in copies.relatives(face)})

    def put(self, record: PhotoRecord) -> None:
        """Add a record, in place of the photo's present one of that kind."""
        if old := self.record(record.photo, record.deleted):
            self.drop(old)
        self._records[record.row["key"]].append(record)

    def drop(self, record: PhotoRecord) -> None:
        self._records[record.row["key"]].remove(record)

    def notes(self, table: TableName, keys: Iterable[int]) -> dict[int, list[Row]]:
        """The markers or aliases under each key, as lists to change in place."""
        held, keys = self._notes[table], list(keys)
        unread = [key for key in keys if key not in held]
        held.update((key, []) for key in unread)
        for row in self._held(table, self.view.lookup(table, np.array(unread))) if unread else ():
            held[row["key"]].append(row)
        return {key: held[key] for key in keys}

    def markers(self, texts: Iterable[str]) -> dict[str, list[Row]]:
        """Those of each content hash or photo. Should another job add one meanwhile, this edit will not land."""
        texts = list(texts)
        keys = keys_of(texts).tolist()
        self._contents.update(keys)
        found = self.notes("markers", keys)
        return {text: found[key] for text, key in zip(texts, keys, strict=True)}

    def edit(self) -> Edit:
        self.with_copies([row for table, row in self._stored.values() if table == "faces"])
        copies.settle(face for record in self._all() if not record.deleted for face in record.faces)
        self._stamp_new_labels()
        added: dict[TableName, list[Row]] = defaultdict(list)
        unchanged: set[int] = set()
        for record in self._all():
            photos, faces = PAIRS[record.deleted]
            staying, new = self._sorted(faces, record.faces)
            record.row["faces"] = len(record.faces)
            # A photo's row is written along with any of its faces, which keeps the links to its label whole.
            if new or not self._is_stored(photos, record.row):
                added[photos].append({**record.row, "faces_at": min(staying, default=None)})
            else:
                unchanged.add(record.row["serial"])
            unchanged.update(staying)
            added[faces] += new
        for table, held in self._notes.items():
            staying, new = self._sorted(table, [{**row, "key": key} for key, rows in held.items() for row in rows])
            unchanged.update(staying)
            added[table] += new
        removed: dict[TableName, list[Row]] = defaultdict(list)
        for serial, (table, row) in self._stored.items():
            if serial not in unchanged:
                removed[table].append(row)
        return Edit(_tables(added), _tables(removed), np.fromiter(self._contents, np.int64), self.erases)

    def _stamp_new_labels(self) -> None:
        """Retention counts labelling a face as seeing the person."""
        now = datetime.now(UTC)
        for record in self._all():
            for face in record.faces:
                _, stored = self._stored.get(face.get("serial", -1), (None, face))
                if face["identity"] not in (None, stored["identity"]):
                    face["labelled"] = now

    def _all(self) -> Iterator[PhotoRecord]:
        return (record for records in self._records.values() for record in records)

    def _held(self, table: TableName, stored: pa.Table) -> list[Row]:
        rows = rows_of(stored, self.view.snapshot.recipe.dimension) if len(stored) else []
        self._stored.update((row["serial"], (table, dict(row))) for row in rows)
        return rows

    def _sorted(self, table: TableName, rows: list[Row]) -> tuple[list[int], list[Row]]:
        """The serials of the rows that are as they were read, and the other rows."""
        new = [row for row in rows if not self._is_stored(table, row)]
        return [row["serial"] for row in rows if self._is_stored(table, row)], new

    def _is_stored(self, table: TableName, row: Row) -> bool:
        stored_in, stored = self._stored.get(row.get("serial", -1), (None, {}))
        return stored_in == table and all(
            row.get(name) is value or (name != "embedding" and row.get(name) == value) for name, value in stored.items()
        )


def _tables(rows: dict[TableName, list[Row]]) -> dict[TableName, pa.Table]:
    return {table: pa.Table.from_pylist(each, SCHEMAS[table]) for table, each in rows.items() if each}
