"""Arrow schemas of the stored and exported tables. docs/storage.md explains keys and serials."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import pyarrow as pa

from schemas.log import TableName

_ADDRESS = [pa.field("key", pa.int64()), pa.field("serial", pa.int64())]

PHOTOS = pa.schema(
    [
        *_ADDRESS,
        ("photo", pa.string()),
        ("status", pa.string()),
        ("faces", pa.int32()),
        ("error", pa.string()),
        ("failure", pa.string()),
        ("version", pa.string()),  # what the source's listing said; null for an imported photo
        ("content", pa.string()),  # hash of the bytes
        ("label", pa.string()),  # what --labels last said
        ("levels", pa.list_(pa.string())),  # quality levels that give exactly these faces
        ("min_face", pa.int32()),
    ]
)

FACES = pa.schema(
    [
        *_ADDRESS,
        ("face_id", pa.string()),
        ("photo", pa.string()),
        ("identity", pa.string()),
        ("main", pa.bool_()),
        ("box", pa.list_(pa.int32())),  # x1, y1, x2, y2
        ("landmarks", pa.list_(pa.float32())),  # x, y of both eyes, the nose and both mouth corners
        ("detection_score", pa.float32()),
        ("quality", pa.float32()),
        ("rejected", pa.string()),
        ("enrolled", pa.timestamp("ms", "UTC")),
        ("embedding", pa.list_(pa.float32())),
    ]
)


class Link(IntEnum):
    """What a row of the links table was keyed by."""

    CONTENT = 0
    IDENTITY = 1
    REJECTED_IDENTITY = 2


# Leads from an identity or a content hash to a photo. A link shares the serial of the row that it describes.
LINKS = pa.schema([*_ADDRESS, ("kind", pa.int8()), ("photo_key", pa.int64())])

# The key and serial of each photo row and face row that has been replaced or removed.
DEAD = pa.schema(_ADDRESS)

SCHEMAS: dict[TableName, pa.Schema] = {"photos": PHOTOS, "faces": FACES, "links": LINKS, "dead": DEAD}

# What a shard keeps of each face beside its vector: enough to answer with no other read.
HITS = pa.schema([FACES.field(name) for name in ("serial", "face_id", "photo", "identity", "box")])

EXPORTED: dict[TableName, list[str]] = {
    "photos": ["photo", "status", "faces", "error"],
    "faces": [
        "face_id",
        "photo",
        "identity",
        "box",
        "landmarks",
        "detection_score",
        "quality",
        "rejected",
        "embedding",
    ],
}


def table_of(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """A table of this schema, in which the columns that are not given are null."""
    rows = len(columns["key"])
    return pa.table([columns[f.name] if f.name in columns else pa.nulls(rows, f.type) for f in schema], schema=schema)
