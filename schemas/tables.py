"""Arrow schemas of the stored and exported tables. docs/storage.md explains keys and serials."""

from collections.abc import Mapping
from enum import IntEnum
from typing import Any

import pyarrow as pa

from schemas.log import TableName

ADDRESS = pa.schema([("key", pa.int64()), ("serial", pa.int64())])  # every table starts with these
_BOX = pa.list_(pa.int32())  # x1, y1, x2, y2
_TIME = pa.timestamp("ms", "UTC")

READER = 2  # raise this when more kinds of file are read, or more faces found, so that ingests look again
WITHHELD = ""  # a photo's label once the person that it named is erased; the photo then takes no label

PHOTOS = pa.schema(
    [
        *ADDRESS,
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
        ("reader", pa.int32()),  # the READER that gave these faces; null in format 1
        ("taken", pa.timestamp("ms")),  # the camera's local time, from EXIF
        ("dated", pa.bool_()),  # whether `taken` was looked for; null in format 1
        ("regions", pa.string()),  # once --labels embedded has read it: its sidecar's version, or "" with no sidecar
        ("faces_at", pa.int64()),  # the serial of one of its faces, if that face was written before this row
    ]
)

FACES = pa.schema(
    [
        *ADDRESS,
        ("face_id", pa.string()),
        ("photo", pa.string()),
        ("identity", pa.string()),
        ("label", pa.string()),  # what --labels embedded last said of this face
        ("main", pa.bool_()),
        ("page", pa.int32()),  # from 1, if the face is past the first page or frame of its file
        ("box", _BOX),
        ("landmarks", pa.list_(pa.float32())),  # x, y of both eyes, the nose and both mouth corners
        ("detection_score", pa.float32()),
        ("quality", pa.float32()),
        ("rejected", pa.string()),
        ("enrolled", _TIME),
        ("labelled", _TIME),  # when its identity last changed, if that was after enrolment
        ("copy_of", pa.string()),  # the face that stands for this one in the index
        ("copies", pa.list_(pa.struct([("face_id", pa.string()), ("photo", pa.string()), ("box", _BOX)]))),
        ("embedding", pa.list_(pa.float32())),
    ]
)


class Link(IntEnum):
    """What a row of the links table was keyed by."""

    CONTENT = 0
    IDENTITY = 1  # of a face that can be found
    NAME = 2  # anywhere else: on a rejected or deleted face, or as the label of a photo that has no such face
    PERSON = 3  # a member's name. Its `photo_key` column holds the person's id


# Leads from an identity or a content hash to a photo. A link shares the serial of the row that it describes.
LINKS = pa.schema([*ADDRESS, ("kind", pa.int8()), ("photo_key", pa.int64())])

# Tombstones: the key and serial of each row that has been replaced or removed, kept until no file holds that row.
DEAD = ADDRESS

# Markers keep an erased face from being enrolled again. A marker keyed by `content` blocks the face at `box` in those
# bytes, or every face in them if it has no box. A marker keyed by a photo says that ingests can skip this `version`.
MARKERS = pa.schema(
    [*ADDRESS, *map(PHOTOS.field, ("content", "version")), *map(FACES.field, ("page", "box", "detection_score"))]
)

# Renames made by the `label` command, keyed by the old name: the `label` that --labels gives. Format 1 has only the
# key, and not the old name itself.
ALIASES = pa.schema([*ADDRESS, ("identity", pa.string()), ("label", pa.string())])

# Which person each face belongs to. `members` is keyed by the face's photo. `rosters` holds the same rows under the
# same serials, keyed by the person.
MEMBERS = pa.schema(
    [
        *ADDRESS,
        FACES.field("face_id"),
        ("group", pa.int64()),  # the faces that were joined for their likeness. A name joins groups into one person
        ("person", pa.int64()),
        ("name", pa.string()),  # what a user said: the face's identity, or else the name that it was vouched for by
        ("vouched", pa.bool_()),  # the face has no identity, and was in the person when a user named that person
        ("apart", pa.list_(pa.int64())),  # the people that a user said this face is not
        ("pending", pa.bool_()),  # `name` has changed, and `person` has not followed yet
        ("deleted", pa.bool_()),  # the face is in `deleted_faces`
    ]
)

# Keyed by the id of a person who was merged into `person`.
MERGES = pa.schema([*ADDRESS, MEMBERS.field("person")])


class Lead(IntEnum):
    """Why cleanup should look at a pair of faces."""

    COPY = 0  # their vectors are close enough for copies
    RIVAL = 1  # they match, and have different identities
    MERGE = 2  # their groups fell just short of being joined
    CONFIRMED = 3  # no pair: a user gave face `a` the label that it had. `b` is the serial of its row


LEADS = pa.schema([*ADDRESS, ("kind", pa.int8()), ("a", pa.string()), ("b", pa.string()), ("score", pa.float32())])

# The bytes of the photos that were enrolled over HTTP. Such a photo's name is UPLOADED and the hash of its bytes.
UPLOADS = pa.schema([*ADDRESS, ("data", pa.large_binary())])
UPLOADED = "upload://"

# What callers have attached to an identity, as JSON, keyed by its name. It goes when the identity's last face does.
METADATA = pa.schema([*ADDRESS, ("identity", pa.string()), ("json", pa.string())])

SCHEMAS: dict[TableName, pa.Schema] = {
    "photos": PHOTOS,
    "faces": FACES,
    "deleted_photos": PHOTOS.append(pa.field("deleted", _TIME)),
    "deleted_faces": FACES,
    "markers": MARKERS,
    "aliases": ALIASES,
    "links": LINKS,
    "dead": DEAD,
    "members": MEMBERS,
    "rosters": MEMBERS,
    "merges": MERGES,
    "leads": LEADS,
    "uploads": UPLOADS,
    "metadata": METADATA,
}

# What a shard keeps of each face beside its vector: enough to answer with no other read.
HITS = pa.schema([FACES.field(name) for name in ("serial", "face_id", "photo", "identity", "box", "copies")])

AUDIT = pa.schema(
    [
        ("time", _TIME),
        ("request", pa.string()),
        ("key", pa.string()),
        ("route", pa.string()),
        ("faces", pa.list_(pa.string())),  # the ids that were matched, erased or shown
        ("shown", pa.bool_()),  # they were only looked at; null in format 1
    ]
)

MADE_WITH = b"facedex.model"  # the key, in an export's metadata, of its pack's name and fingerprint

EXPORTED: dict[TableName, list[str]] = {
    "photos": ["photo", "status", "faces", "error", "taken"],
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
        "copy_of",
        "page",
    ],
}


def table_of(schema: pa.Schema, columns: Mapping[str, Any]) -> pa.Table:
    """A table of this schema, in which the columns that are not given are null."""
    rows = len(columns["key"])
    return pa.table([columns[f.name] if f.name in columns else pa.nulls(rows, f.type) for f in schema], schema=schema)
