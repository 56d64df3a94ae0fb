"""Notes of finished steps, so that a build that was killed does not repeat them."""

import hashlib
from collections.abc import Callable
from typing import TypeVar

from pydantic import ValidationError

from index.store.objects import Objects
from index.store.segments import file_name
from schemas.errors import MissingObjectError
from schemas.log import Blob, Shard, Training

_PREFIX = "builds/"

Step = TypeVar("Step", Shard, Training)


def once(
    objects: Objects, job: str, kind: type[Step], inputs: str, make: Callable[[], Step | None]
) -> tuple[Step | None, bool]:
    """The step's result, and whether an earlier build had left it. `inputs` must name all that it depends on."""
    key = f"{_PREFIX}{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.json"
    try:
        earlier = kind.model_validate_json(objects.get(key))
        # The other job's files may be swept at any moment, so this job takes copies under its own lease.
        copies = {field: _adopted(objects, job, blob) for field, blob in earlier if isinstance(blob, Blob)}
        return earlier.model_copy(update=copies), True
    except (MissingObjectError, ValidationError):
        result = make()
    if result:
        objects.put(key, result.model_dump_json().encode())
    return result, False


def forget_all(objects: Objects) -> None:
    for entry in list(objects.entries(_PREFIX)):
        if entry.key.endswith(".json"):
            objects.delete(entry.key)


def _adopted(objects: Objects, job: str, blob: Blob) -> Blob:
    name = file_name(job, blob.name.rpartition(".")[2])
    objects.copy(blob.name, name)
    return blob.model_copy(update={"name": name})
