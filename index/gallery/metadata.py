"""The JSON that callers attach to an identity."""

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from index.people.finding import no_identity
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import distinct, keys_of
from index.tables.parquet import ints
from index.tables.segments import Edit
from index.tables.view import View
from schemas.errors import InputError, TooLargeError

MAX_BYTES, MAX_DEPTH = 16 << 10, 16


def metadata_of(view: View, names: Iterable[str]) -> dict[str, dict[str, Any]]:
    """The metadata of those of these identities that have any."""
    if not view.snapshot.rows("metadata"):
        return {}
    rows = view.lookup("metadata", keys_of(names)).to_pylist()
    return {row["identity"]: json.loads(row["json"]) for row in rows if row["json"]}


def metadata_text(metadata: dict[str, Any] | None) -> str | None:
    """The metadata as it is stored. Raises if it is past a limit, or is not JSON that every reader takes."""
    if metadata is None:
        return None
    level: list[Any] = [metadata]
    for _ in range(MAX_DEPTH):
        values = (each.values() if isinstance(each, dict) else each for each in level)
        level = [value for each in values for value in each if isinstance(value, dict | list)]
    if level:
        raise TooLargeError(f"Metadata may be nested {MAX_DEPTH} deep.")
    try:
        data = json.dumps(metadata, ensure_ascii=False, allow_nan=False, separators=(",", ":")).encode()
    except ValueError:
        raise InputError("Metadata cannot hold NaN, infinity or half of a surrogate pair.") from None
    if len(data) > MAX_BYTES:
        raise TooLargeError(f"The metadata has {len(data):,} bytes, and the limit is {MAX_BYTES:,}.")
    return data.decode()


def set_metadata(job: Job, name: str, text: str | None) -> None:
    def plan(view: View) -> tuple[Edit, None]:
        faces = view.of_identities([name], [])
        if not len(faces):
            raise no_identity(view, name)
        draft = Draft(view)
        draft.metadata([name])[name][:] = [{"identity": name, "json": text}]
        edit = draft.edit()
        # An erasure of those faces in the meantime must not be followed by this.
        return replace(edit, contents=distinct(edit.contents, ints(faces, "key"))), None

    job.apply(plan)


def carry_metadata(draft: Draft, old: str, new: str) -> None:
    """Move metadata along with a rename. In a merge, the identity that stays keeps its own if it has any."""
    if old != new:
        leaving, staying = draft.metadata([old, new]).values()
        if leaving and not (staying and staying[0]["json"]):
            staying[:] = [{"identity": new, "json": leaving[0]["json"]}]
        leaving.clear()
