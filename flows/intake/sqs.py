"""Moving bucket notifications from an SQS queue into the gallery's inbox."""

import logging
import re
import time
from typing import Any

from index.objects.aws import aws_client, aws_errors
from index.objects.interface import Objects
from index.parallel import in_parts
from index.sources import inbox
from index.sources.notifications import photos_in
from index.sources.source import Source
from schemas.errors import InputError

_MOST_MESSAGES, _MOST_SECONDS = 1000, 0.5  # in one batch
_A_CALL = 10  # SQS's limit
_WAIT_SECONDS = 5

logger = logging.getLogger(__name__)


def relay(url: str, source: Source, objects: Objects) -> bool:
    """Move one batch, and say if there was one. Messages are deleted only when the inbox holds them."""
    with aws_errors(f"Cannot read the queue {url}"):
        messages = _gathered(url)
        photos = []
        for message in messages:
            try:
                photos += photos_in(message["Body"])
            except InputError as error:
                logger.warning("%s It is set aside as %s", error, inbox.set_aside(objects, message["Body"].encode()))
        inbox.post(objects, filter(source.may_hold, photos))
        for part in in_parts(messages, _A_CALL):  # one that fails to be deleted comes again, which is harmless
            entries = [{"Id": str(at), "ReceiptHandle": each["ReceiptHandle"]} for at, each in enumerate(part)]
            _client(url).delete_message_batch(QueueUrl=url, Entries=entries)
    return bool(messages)


def _client(url: str) -> Any:
    """For the queue's own region, which may not be the buckets'."""
    region = re.match(
        r"https?://(?:sqs(?:-fips)?\.([a-z0-9-]+)\.(?:amazonaws|api)|([a-z0-9-]+)\.queue\.amazonaws)\.", url
    )
    return aws_client("sqs", (region[1] or region[2]) if region else None)


def _gathered(url: str) -> list[dict[str, Any]]:
    def received(wait: int) -> list[dict[str, Any]]:
        reply = _client(url).receive_message(QueueUrl=url, MaxNumberOfMessages=_A_CALL, WaitTimeSeconds=wait)
        return list(reply.get("Messages", []))

    messages = more = received(_WAIT_SECONDS)
    deadline = time.monotonic() + _MOST_SECONDS
    while more and len(messages) < _MOST_MESSAGES and time.monotonic() < deadline:
        messages = messages + (more := received(0))
    return messages
