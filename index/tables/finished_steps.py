"""Receipts for finished steps, so that a build, migration, import or check that was killed does not repeat them."""

import hashlib
import json
from collections.abc import Callable
from contextlib import suppress

from pydantic import ValidationError

from index.objects.blobs import fault_in
from index.objects.interface import Objects
from index.tables.segments import file_name
from schemas.errors import MissingObjectError
from schemas.log import Blob, Record

ALL = "receipts/"
BUILDS = f"{ALL}build-"
MIGRATION = f"{ALL}migration-"
IMPORTS = f"{ALL}import-"
CHECKS = f"{ALL}check-"


def once[Step: Record](
    objects: Objects, job: str, kind: type[Step], inputs: str, make: Callable[[], Step | None]
) -> tuple[Step | None, bool]:
    """Run `make`, unless a receipt holds its result. Returns the result, and whether it came from a receipt."""
    key = receipt_key(inputs)
    with suppress(MissingObjectError, ValidationError):
        earlier = kind.model_validate_json(objects.get(key))
        # The other job's files may be swept at any moment, so this job takes copies under its own lease.
        copies = {field: _adopted(objects, job, blob) for field, blob in earlier if isinstance(blob, Blob)}
        if not any(fault_in(objects, blob) for blob in copies.values()):
            return earlier.model_copy(update=copies), True
    result = make()
    if result:
        objects.put(key, result.model_dump_json().encode())
    return result, False


def receipt_key(inputs: str) -> str:
    """`inputs` starts with a group, such as BUILDS, and goes on to name all that the step's result depends on."""
    group = inputs.partition("-")[0]
    return f"{group}-{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.json"


def named_files(objects: Objects) -> set[str]:
    """The names of all the files that receipts refer to."""
    names: set[str] = set()
    for key in _keys(objects, ALL):
        with suppress(MissingObjectError):
            receipt = json.loads(objects.get(key))
            names.update(field["name"] for field in receipt.values() if isinstance(field, dict))
    return names


def forget(objects: Objects, group: str) -> None:
    """Delete the receipts of one group, or ALL of them."""
    for key in _keys(objects, group):
        objects.delete(key)


def _keys(objects: Objects, group: str) -> list[str]:
    return [entry.key for entry in objects.entries(ALL) if entry.key.startswith(group) and entry.key.endswith(".json")]


def _adopted(objects: Objects, job: str, blob: Blob) -> Blob:
    """Copy another job's file into this job's folder."""
    name = file_name(job, blob.name.partition(".")[2])
    objects.copy(blob.name, name)
    return blob.model_copy(update={"name": name})
