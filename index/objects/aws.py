"""boto3 clients, and their errors as facedex's. Credentials, region and endpoint come from the usual AWS_* settings."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import lru_cache
from typing import Any

import boto3
import botocore.session
import botocore.utils
import urllib3
from boto3.exceptions import Boto3Error
from botocore import exceptions as boto
from botocore.config import Config

from schemas.errors import (
    ArchivedError,
    CredentialsError,
    DeniedError,
    FacedexError,
    MissingBucketError,
    MissingObjectError,
    StorageError,
)

_SMALL_BODY = 2 << 20  # bytes
_BODY_ATTEMPTS = 5
_BROKEN_BODY = (
    boto.HTTPClientError,
    boto.IncompleteReadError,
    boto.FlexibleChecksumError,
    urllib3.exceptions.HTTPError,
)
_CREDENTIAL_CODES = {
    "AuthorizationHeaderMalformed",
    "ExpiredToken",
    "InvalidAccessKeyId",
    "InvalidToken",
    "RequestTimeTooSkewed",
    "SignatureDoesNotMatch",
    "TokenRefreshRequired",
}
_CREDENTIAL_ERRORS = (
    boto.NoCredentialsError,
    boto.PartialCredentialsError,
    boto.CredentialRetrievalError,
    boto.ProfileNotFound,
    boto.SSOError,
    boto.TokenRetrievalError,
)
_ERRORS_BY_CODE: dict[str, type[StorageError]] = {
    "NoSuchKey": MissingObjectError,
    "NoSuchBucket": MissingBucketError,
    "404": MissingObjectError,
    "AccessDenied": DeniedError,
    "403": DeniedError,
    "InvalidObjectState": ArchivedError,
}

_making_client = threading.Lock()


@contextmanager
def aws_errors(attempt: str) -> Iterator[None]:
    """Turn boto3's errors into facedex's errors, with a message that starts with `attempt`."""
    try:
        yield
    except (boto.ClientError, boto.BotoCoreError, Boto3Error) as error:
        raise _translated(error, attempt) from None


def aws_client(service: str, region: str | None = None) -> Any:
    """A shared client for the service.

    AWS's own hosts set AWS_REGION, which is read here since botocore reads only AWS_DEFAULT_REGION and the profile.
    """
    environment = tuple((name, os.environ[name]) for name in os.environ if name.startswith("AWS_"))
    with _making_client:
        return _client_for(service, region or os.environ.get("AWS_REGION") or None, environment)


def whole_body(request: Callable[[], Any]) -> bytes:
    """Make the request and read its body, again if the body breaks off. botocore's own retries end at the headers."""
    for attempt in range(_BODY_ATTEMPTS - 1):
        body = request()["Body"]
        try:
            return bytes(body.read())
        except _BROKEN_BODY:
            time.sleep(0.05 * 2**attempt)
    return bytes(request()["Body"].read())


@lru_cache(maxsize=2)
def _client_for(service: str, region: str | None, environment: tuple[tuple[str, str], ...]) -> Any:
    """One client, and so one connection pool, for as long as the AWS settings stay the same."""
    config = Config(
        retries={"mode": "standard", "total_max_attempts": 5},
        connect_timeout=10,
        max_pool_connections=48,
        request_checksum_calculation="when_required",
    )
    session = botocore.session.get_session()
    session.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=_timestamp)
    client = boto3.Session(botocore_session=session).client(service, region, config=config)  # type: ignore[call-overload]
    client.meta.events.register("before-send.s3.PutObject", _send_at_once)
    return client


def _timestamp(value: str) -> datetime:
    """Parse a timestamp quickly. A listing has one for each key, and botocore's parser would take most of its time."""
    try:
        return datetime.fromisoformat(value)
    except TypeError, ValueError:
        return botocore.utils.parse_timestamp(value)


def _send_at_once(request: Any, **_: object) -> None:
    """Drop `Expect: 100-continue` from a small upload, since it would double the round trips of every commit."""
    if int(request.headers.get("Content-Length", _SMALL_BODY)) < _SMALL_BODY:
        request.headers.pop("Expect", None)


def _translated(error: Exception, attempt: str) -> FacedexError:
    code = error.response["Error"].get("Code", "") if isinstance(error, boto.ClientError) else ""
    cause = " ".join(str(error).split()).rstrip(".")
    if code in _CREDENTIAL_CODES or isinstance(error, _CREDENTIAL_ERRORS):
        return CredentialsError(
            f"{attempt}: {cause}.\nCheck AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE. "
            "For an EC2 instance role, set AWS_EC2_METADATA_DISABLED=false."
        )
    return _ERRORS_BY_CODE.get(code, StorageError)(f"{attempt}: {cause}.")
