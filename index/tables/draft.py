"""Editing photos as records: load the records, change them in place, and get the difference as an `Edit`."""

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
from schemas.tables import SCHEMAS, UPLOADED


class Draft:
    """The working set of one transaction: rows read from a view, which the caller changes in place.

    `edit` compares the rows with what was read. A photo has at most one live record and one deleted record.
    A face's row of the `members` table comes with it, under "member", and follows it wherever it goes.
    """

    def __init__(self, view: View) -> None:
        self.view = view
        self.erases = False
        self._stored: dict[int, tuple[TableName, Row]] = {}  # by serial, as they were read
        self._records: dict[int, list[PhotoRecord]] = {}  # by key
        self._notes: dict[TableName, dict[int, list[Row]]] = {"markers": {}, "aliases": {}, "metadata": {}}
        self._watched: set[int] = set()  # keys under which another job's change is a conflict

    def records(self, keys: Iterable[int]) -> list[PhotoRecord]:
        """The live and deleted records with these keys. Asking for many keys at once takes the same reads as one."""
        keys = list(dict.fromkeys(map(int, keys)))
        unread = [key for key in keys if key not in self._records]
        if unread:
            self._load_records(unread)
        return [record for key in keys for record in self._records[key]]

    def presume_absent(self, keys: Iterable[int]) -> None:
        """Save the reads for photos that the view is known not to have."""
        self._records.update((int(key), []) for key in keys)

    def record(self, photo: str, deleted: bool = False) -> PhotoRecord | None:
        """The photo's live record, or with `deleted` its deleted record."""
        for record in self.records([key_of(photo)]):
            if record.photo == photo and record.deleted == deleted:
                return record
        return None

    def with_content(self, contents: Iterable[str]) -> list[PhotoRecord]:
        """The records of the photos that have any of these content hashes."""
        wanted = set(contents)
        return [record for record in self.records(self.view.linked(wanted)) if record.row.get("content") in wanted]

    def with_name(self, name: str) -> list[PhotoRecord]:
        """The records that have this label, or a face of this identity."""
        found = []
        for record in self.records(self.view.linked([name])):
            if record.label == name or any(name in (face["identity"], face.get("label")) for face in record.faces):
                found.append(record)
        return found

    def rename_vouched(self, old: str, new: str | None) -> int:
        """Change or remove a name on the faces that have it only through their person. Counts those faces."""
        rosters = self.view.lookup("rosters", self.view.people_named([old]), ["face_id", "name", "vouched"])
        ids = [row["face_id"] for row in rosters.to_pylist() if row["vouched"] and row["name"] == old]
        faces = [face for _, face in self.faces(ids) if face.get("member")]
        for face in faces:
            face["member"] = {**face["member"], "name": new, "vouched": bool(new), "pending": bool(new)}
        return len(faces)

    def faces(self, ids: Iterable[str]) -> list[tuple[PhotoRecord, Row]]:
        """The faces with these ids, each with its photo's record."""
        wanted = dict.fromkeys(ids)
        records = self.records(map(photo_key, wanted))
        return [(record, face) for record in records for face in record.faces if face["face_id"] in wanted]

    def with_copies(self, faces: Iterable[Row]) -> list[tuple[PhotoRecord, Row]]:
        """Every member of the groups of copies that these faces are in, each with its photo's record."""
        # Two hops reach a whole group: from a copy to its representative, and from there to the other copies.
        first_hop = {relative for face in faces for relative in copies.relatives(face)}
        second_hop = {relative for _, face in self.faces(first_hop) for relative in copies.relatives(face)}
        return self.faces(first_hop | second_hop)

    def put(self, record: PhotoRecord) -> None:
        """Add a record. A live record replaces the photo's live record, and a deleted record its deleted record."""
        if old := self.record(record.photo, record.deleted):
            self.drop(old)
        self._records[record.row["key"]].append(record)

    def drop(self, record: PhotoRecord) -> None:
        self._records[record.row["key"]].remove(record)

    def notes(self, table: TableName, keys: Iterable[int]) -> dict[int, list[Row]]:
        """The markers, aliases or metadata under each key, as lists to change in place."""
        keys = list(keys)
        loaded = self._notes[table]
        unread = [key for key in keys if key not in loaded]
        if unread:
            loaded.update((key, []) for key in unread)
            for row in self._track(table, self.view.lookup(table, np.array(unread))):
                loaded[row["key"]].append(row)
        return {key: loaded[key] for key in keys}

    def markers(self, texts: Iterable[str]) -> dict[str, list[Row]]:
        """The markers of each content hash or photo. If another job adds such a marker, this edit will conflict."""
        texts = list(texts)
        keys = keys_of(texts).tolist()
        self._watched.update(keys)
        found = self.notes("markers", keys)
        return {text: found[key] for text, key in zip(texts, keys, strict=True)}

    def metadata(self, names: Iterable[str]) -> dict[str, list[Row]]:
        """Each identity's row of metadata, if it has one. If another job changes that, this edit will conflict."""
        keys = {name: key_of(name) for name in names}
        self._watched.update(keys.values())
        found = self.notes("metadata", keys.values())
        return {name: found[key] for name, key in keys.items()}

    def edit(self) -> Edit:
        """The rows to add and to remove so that the tables match this draft. Groups of copies are settled first."""
        self._drop_unused_metadata()
        live_faces_read = [row for table, row in self._stored.values() if table == "faces"]
        self.with_copies(live_faces_read)  # loads the rest of their groups, which `settle` needs
        copies.settle(face for record in self._all() if not record.deleted for face in record.faces)
        self._stamp_new_labels()

        added: dict[TableName, list[Row]] = defaultdict(list)
        unchanged: set[int] = set()  # serials
        for record in self._all():
            photo_table, face_table = PAIRS[record.deleted]
            staying, new_faces = self._split_unchanged(face_table, record.faces)
            record.row["faces"] = len(record.faces)
            # A photo's row is rewritten along with any of its faces, which keeps the links to its label complete.
            if new_faces or not self._is_stored(photo_table, record.row):
                added[photo_table].append({**record.row, "faces_at": min(staying, default=None)})
            else:
                unchanged.add(record.row["serial"])
            unchanged.update(staying)
            added[face_table] += new_faces
            staying, new_members = self._split_unchanged("members", record.members())
            unchanged.update(staying)
            added["members"] += new_members
        for table, rows_by_key in self._notes.items():
            notes = [{**row, "key": key} for key, rows in rows_by_key.items() for row in rows]
            staying, new_notes = self._split_unchanged(table, notes)
            unchanged.update(staying)
            added[table] += new_notes

        removed: dict[TableName, list[Row]] = defaultdict(list)
        for serial, (table, row) in self._stored.items():
            if serial not in unchanged:
                removed[table].append(row)
        uploads = [row["key"] for row in removed["photos"] if row["photo"].startswith(UPLOADED)]
        if gone := [key for key in uploads if not self._records[key]]:
            removed["uploads"] = self.view.lookup("uploads", np.array(gone), []).to_pylist()
        return Edit(_tables(added), _tables(removed), np.fromiter(self._watched, np.int64), self.erases)

    def _load_records(self, keys: list[int]) -> None:
        self._records.update((key, []) for key in keys)
        for photo_table, face_table in PAIRS:
            photos = self.view.lookup(photo_table, np.array(keys))
            by_photo = {row["photo"]: PhotoRecord(row) for row in self._track(photo_table, photos)}
            if not by_photo:
                continue
            for face in self._track(face_table, self.view.faces_of(photos, face_table)):
                by_photo[face["photo"]].faces.append(face)
            for record in by_photo.values():
                self._records[record.row["key"]].append(record)
        records = [record for key in keys for record in self._records[key]]
        faces = {(face["face_id"], record.deleted): face for record in records for face in record.faces}
        stored = np.array([record.row["key"] for record in records], np.int64)
        for member in self._track("members", self.view.lookup("members", stored)):
            if owner := faces.get((member["face_id"], member["deleted"])):
                owner["member"] = member

    def _drop_unused_metadata(self) -> None:
        """Drop the metadata of the identities that lose their last face, or a later namesake would get it."""

        def unused(names: Iterable[str]) -> set[str]:
            return set(names) - {face["identity"] for record in self._all() for face in record.faces}

        if self.view.snapshot.rows("metadata"):
            read = (row["identity"] for table, row in self._stored.values() if table in ("faces", "deleted_faces"))
            stored = {name: rows for name, rows in self.metadata(unused(filter(None, read))).items() if rows}
            self.records(self.view.linked(stored))
            for name in unused(stored):
                stored[name].clear()

    def _stamp_new_labels(self) -> None:
        """Set `labelled` on each stored face that got a new identity. Retention counts that as seeing the person."""
        now = datetime.now(UTC)
        for record in self._all():
            for face in record.faces:
                _, stored = self._stored.get(face.get("serial", -1), (None, face))
                if face["identity"] not in (None, stored["identity"]):
                    face["labelled"] = now

    def _all(self) -> Iterator[PhotoRecord]:
        return (record for records in self._records.values() for record in records)

    def _track(self, table: TableName, stored: pa.Table) -> list[Row]:
        """Turn an Arrow table into editable rows, and keep a copy of each row for `edit` to compare with."""
        rows = rows_of(stored, self.view.snapshot.recipe.dimension) if len(stored) else []
        for row in rows:
            self._stored[row["serial"]] = (table, dict(row))
        return rows

    def _split_unchanged(self, table: TableName, rows: list[Row]) -> tuple[list[int], list[Row]]:
        """The serials of the unchanged rows, and the rows that are new or changed."""
        unchanged, changed = [], []
        for row in rows:
            if self._is_stored(table, row):
                unchanged.append(row["serial"])
            else:
                changed.append(row)
        return unchanged, changed

    def _is_stored(self, table: TableName, row: Row) -> bool:
        """Whether the row was read from this table and has not changed since."""
        stored_in, stored = self._stored.get(row.get("serial", -1), (None, {}))
        if stored_in != table:
            return False
        for column, value in stored.items():
            if row.get(column) is value:
                continue
            # An embedding is an array, and counts as unchanged only if it is the same object.
            if column == "embedding" or row.get(column) != value:
                return False
        return True


def _tables(rows: dict[TableName, list[Row]]) -> dict[TableName, pa.Table]:
    return {table: pa.Table.from_pylist(each, SCHEMAS[table]) for table, each in rows.items() if each}
