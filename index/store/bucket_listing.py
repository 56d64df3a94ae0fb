"""Listing a large S3 prefix as several ranges of keys at once."""

import itertools
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ObjectTypeDef

_RANGES = 8
_FOLDER_PAGES = 4  # read to choose the ranges


def list_objects(client: "S3Client", bucket: str, prefix: str) -> Iterator["ObjectTypeDef"]:
    def page(after: str, until: str | None) -> tuple[list["ObjectTypeDef"], str | None]:
        """Some of the keys in (after, until], and where to go on."""
        reply = client.list_objects_v2(Bucket=bucket, Prefix=prefix, StartAfter=after)
        items = reply.get("Contents", [])
        while reply.get("IsTruncated") and not items:  # a run of delete markers can fill a page
            reply = client.list_objects_v2(
                Bucket=bucket, Prefix=prefix, ContinuationToken=reply["NextContinuationToken"]
            )
            items = reply.get("Contents", [])
        within = [item for item in items if until is None or item["Key"] <= until]
        return within, items[-1]["Key"] if reply.get("IsTruncated") and len(within) == len(items) else None

    items, after = page("", None)
    yield from items
    if after is None:
        return
    folders = [folder for folder in _folders(client, bucket, prefix) if folder > after]
    cuts = folders[:: max(1, -(-len(folders) // _RANGES))]
    with ThreadPoolExecutor(_RANGES + 1) as threads:
        ranges = zip([after, *cuts], [*cuts, None], strict=True)
        running = {threads.submit(page, start, until): until for start, until in ranges}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                (items, after), until = future.result(), running.pop(future)
                if after is not None:
                    running[threads.submit(page, after, until)] = until
                yield from items


def _folders(client: "S3Client", bucket: str, prefix: str) -> list[str]:
    """The first level at which the prefix branches, in order."""
    pages = client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, Delimiter="/")
    found = [
        each["Prefix"] for page in itertools.islice(pages, _FOLDER_PAGES) for each in page.get("CommonPrefixes", [])
    ]
    return _folders(client, bucket, found[0]) if len(found) == 1 else sorted(found)
