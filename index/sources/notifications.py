"""Which photos a bucket notification is about. Whether they were added or deleted is for the bucket to say."""

import json
from typing import Any
from urllib.parse import unquote_plus

from schemas.errors import InputError

# In bytes.
_LONGEST_S3_URI = 1024 + 69  # the key, and "s3://bucket/" with a bucket name of 63
_LONGEST_PATH = 4095
_LONGEST_NAME = 255  # of one file or folder


def photos_in(message: bytes | str) -> list[str]:
    """The photos that a notification names.

    Reads S3's and MinIO's records, bare or in SNS's envelope; EventBridge's events; and `{"photos": [...]}`.
    """
    try:
        photos = _photos(json.loads(message))
        if not all(map(_is_possible, photos)):
            raise ValueError
    except ValueError, KeyError, TypeError, AttributeError, RecursionError:
        raise InputError('This is no S3, SNS or EventBridge notification, nor {"photos": [URI, ...]}.') from None
    return photos


def _photos(event: dict[str, Any]) -> list[str]:
    if event.get("Event") == "s3:TestEvent":
        return []
    if event.get("Type") == "Notification":
        return _photos(json.loads(event["Message"]))
    if "detail" in event:
        bucket, key = event["detail"]["bucket"]["name"], event["detail"]["object"]["key"]
        # Senders differ on whether this key is encoded, and looking up a key that does not exist does no harm.
        return [f"s3://{bucket}/{spelling}" for spelling in dict.fromkeys([key, unquote_plus(key)])]
    if isinstance(event.get("photos"), list):
        return list(event["photos"])
    objects = (record["s3"] for record in event["Records"])
    return [f"s3://{each['bucket']['name']}/{unquote_plus(each['object']['key'])}" for each in objects]


def _is_possible(photo: str) -> bool:
    """Whether S3 or a file system could hold a photo of this name."""
    encoded = photo.encode()
    if b"\0" in encoded:
        return False
    if photo.startswith("s3://"):
        return len(encoded) <= _LONGEST_S3_URI
    return len(encoded) <= _LONGEST_PATH and all(len(name) <= _LONGEST_NAME for name in encoded.split(b"/"))
