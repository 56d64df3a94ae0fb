"""Reading photos and vectors from requests, and describing those bodies for OpenAPI."""

import base64
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from pydantic import BaseModel, ValidationError
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartParser
from starlette.requests import Request

from index.gallery.vectors import parse_npy, unit_vectors
from schemas.api import MAX_BODY, MAX_HITS, MAX_ROWS, NPY, PhotoQuery, VectorQuery
from schemas.arrays import Floats
from schemas.errors import InputError, InvalidError, TooLargeError
from workers.service.searching import Asked

MultiPartParser.spool_max_size = MAX_BODY  # or a probe photo would be written to a temporary file

_FILE_NAME = re.compile(rb"(@|\w+://)[^\0-\x1f]{1,4096}\s*|[^\0-\x1f]{1,4096}\.\w{2,5}\s*")
_SPARE_VALUES = 8  # in a JSON body, beside its vectors
_FEW_PARTS = 8
_LIGHT_JSON = 8 << 20
_FILE = {"type": "string", "format": "binary"}


def described(content: dict[str, Any]) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": {kind: {"schema": each} for kind, each in content.items()}}}


def form_of(*fields: str) -> dict[str, Any]:
    return {"multipart/form-data": {"type": "object", "properties": dict.fromkeys(fields, _FILE), "required": fields}}


PHOTO_BODY = described(
    {**form_of("image"), "application/octet-stream": _FILE, "application/json": PhotoQuery.model_json_schema()}
)
VECTORS_BODY = described(
    {"application/json": VectorQuery.model_json_schema(), NPY: _FILE, "application/octet-stream": _FILE}
)


async def body_of(request: Request) -> bytes:
    """A long body is joined off the event loop."""
    parts = [part async for part in request.stream() if part]
    return b"".join(parts) if len(parts) <= _FEW_PARTS else await run_in_threadpool(b"".join, parts)


async def uploads_in(request: Request, *fields: str) -> list[tuple[str, bytes]]:
    """A name and bytes for each field. One photo may also be the whole body."""
    if len(fields) == 1 and not request.headers.get("content-type", "").lower().startswith("multipart/"):
        body = await body_of(request)
        if re.match(rb"\s*\{", body):
            decode = partial(_from_json, body)
            heavy = request.app.state.worker.heavy
            body = decode() if len(body) <= _LIGHT_JSON else await heavy(request.state.claim, 5 * len(body), decode)
        photos = [(fields[0], body)]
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
    text = _parsed(PhotoQuery, body).image
    text = text.partition(",")[2] if text.startswith("data:") else text
    digits = text.encode().translate(None, b"= \t\r\n")  # encoders differ in padding and in line breaks
    try:
        return base64.b64decode(digits + b"=" * (-len(digits) % 4), b"-_", validate=True)
    except ValueError:
        raise InputError("`image` is not Base64. Encode the photo's bytes; a name or address is not fetched.") from None


def _parsed[Query: BaseModel](kind: type[Query], body: bytes) -> Query:
    """Pydantic's own error holds its input, and would carry all of it back from the process for heavy work."""
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        raise InvalidError(first_problem(error.errors(include_input=False))) from None


def first_problem(problems: Sequence[Any]) -> str:
    return f"{'.'.join(map(str, problems[0]['loc']))[:200] or 'body'}: {problems[0]['msg']}."


def _values_in(body: bytes) -> int:
    """About how many values JSON holds, told without parsing it. A parsed value takes many times its text's memory."""
    return body.count(b",")


def is_npy(body: bytes) -> bool:
    return body.startswith(b"\x93NUMPY")


def most_values(dimension: int, claimed: int) -> int:
    """How many numbers a body may get parsed, if it has room for `claimed`."""
    return min(claimed, MAX_ROWS * dimension + _SPARE_VALUES)


def vectors_in(body: bytes, asked: Asked, dimension: int) -> tuple[Floats, Asked]:
    """`k` and `fpir` in a JSON body override the query string."""
    if is_npy(body):
        vectors = parse_npy(body, dimension, MAX_ROWS)
    else:
        if _values_in(body) > MAX_ROWS * dimension + _SPARE_VALUES:
            raise TooLargeError(f"A request takes up to {MAX_ROWS:,} vectors of {dimension} values.")
        query = _parsed(VectorQuery, body)
        if wrong := set(map(len, query.vectors)) - {dimension}:
            raise InputError(f"The body has a vector of {wrong.pop()} values, and the gallery's have {dimension}.")
        vectors = unit_vectors(np.array(query.vectors), dimension, "the body")
        asked = asked._replace(k=query.k or asked.k, fpir=query.fpir or asked.fpir)
    if len(vectors) * asked.k > MAX_HITS:
        raise TooLargeError(f"A request takes up to {MAX_ROWS:,} vectors, and up to {MAX_HITS:,} hits in all.")
    return vectors, asked
