"""Reading photos and vectors from requests, and describing those bodies for OpenAPI."""

import base64
import re
from typing import Any

import numpy as np
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartParser
from starlette.requests import Request

from index.gallery.vectors import parse_npy, unit_vectors
from schemas.api import MAX_BODY, MAX_HITS, MAX_ROWS, NPY, PhotoQuery, VectorQuery
from schemas.arrays import Floats
from schemas.errors import InputError, TooLargeError
from workers.service.searching import Asked

MultiPartParser.spool_max_size = MAX_BODY  # or a probe photo would be written to a temporary file

_FILE_NAME = re.compile(rb"(@|\w+://)[^\0-\x1f]{1,4096}\s*|[^\0-\x1f]{1,4096}\.\w{2,5}\s*")
_SPARE_VALUES = 8  # in a JSON body, beside its vectors
_FILE = {"type": "string", "format": "binary"}


def described(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {kind: {"schema": each} for kind, each in content.items()}}}


def form_of(*fields: str) -> dict[str, Any]:
    return {"multipart/form-data": {"type": "object", "properties": dict.fromkeys(fields, _FILE), "required": fields}}


PHOTO_BODY = described(
    {**form_of("image"), "application/octet-stream": _FILE, "application/json": PhotoQuery.model_json_schema()}
)
VECTORS_BODY = described({"application/json": VectorQuery.model_json_schema(), NPY: _FILE})


async def uploads_in(request: Request, *fields: str) -> list[tuple[str, bytes]]:
    """A name and bytes for each field. One photo may also be the whole body."""
    if len(fields) == 1 and not request.headers.get("content-type", "").lower().startswith("multipart/"):
        body = await request.body()
        photos = [(fields[0], await run_in_threadpool(_from_json, body) if re.match(rb"\s*\{", body) else body)]
    else:
        async with request.form(max_files=len(fields), max_fields=8) as form:
            files = [file for file in map(form.get, fields) if isinstance(file, UploadFile)]
            photos = [(file.filename or field, await file.read()) for field, file in zip(fields, files, strict=False)]
    if len(photos) < len(fields) or not all(data for _, data in photos):
        ways = "the body or as the multipart file" if len(fields) == 1 else "each of the multipart files"
        raise InputError(f"Send a photo as {ways} {' and '.join(f'`{field}`' for field in fields)}.")
    if any(_FILE_NAME.fullmatch(data) for _, data in photos):
        raise InputError("That is a file's name or address. Send its bytes, as `curl --data-binary @photo.jpg` does.")
    return photos


def _from_json(body: bytes) -> bytes:
    if _values_in(body) > _SPARE_VALUES:
        raise InputError('A photo in JSON is {"image": "BASE64"}, with no other fields.')
    text = PhotoQuery.model_validate_json(body).image
    text = text.partition(",")[2] if text.startswith("data:") else text
    digits = text.encode().translate(None, b"= \t\r\n")  # encoders differ in padding and in line breaks
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError("`image` is not Base64. Encode the photo's bytes; a name or address is not fetched.") from None


def _values_in(body: bytes) -> int:
    """About how many values JSON holds, told without parsing it. A parsed value takes many times its text's memory."""
    return body.count(b",")


def vectors_in(body: bytes, asked: Asked, dimension: int) -> tuple[Floats, Asked]:
    """`k` and `fpir` in a JSON body override the query string."""
    if body.startswith(b"\x93NUMPY"):
        vectors = parse_npy(body, dimension)
    else:
        if _values_in(body) > MAX_ROWS * dimension + _SPARE_VALUES:
            raise TooLargeError(f"A request takes up to {MAX_ROWS:,} vectors of {dimension} values.")
        query = VectorQuery.model_validate_json(body)
        if wrong := set(map(len, query.vectors)) - {dimension}:
            raise InputError(f"The body has a vector of {wrong.pop()} values, and the gallery's have {dimension}.")
        vectors = unit_vectors(np.array(query.vectors), dimension, "the body")
        asked = asked._replace(k=query.k or asked.k, fpir=query.fpir or asked.fpir)
    if len(vectors) > MAX_ROWS or len(vectors) * asked.k > MAX_HITS:
        raise TooLargeError(f"A request takes up to {MAX_ROWS:,} vectors, and up to {MAX_HITS:,} hits in all.")
    return vectors, asked
