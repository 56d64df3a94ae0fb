"""Listing a large S3 prefix by listing several of its folders in parallel.

Servers disagree on the order of keys: AWS gives byte order, and SeaweedFS goes folder by folder. So nothing here
compares keys. Every prefix is a whole folder, since SeaweedFS 4.18 skips keys between the pages of any other prefix.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client
    from mypy_boto3_s3.type_defs import ListObjectsV2OutputTypeDef, ObjectTypeDef

_PARALLEL = 8
_MOST_FOLDERS = 256  # each folder costs a request, so beyond this it is quicker to page through the parent


def list_objects(client: S3Client, bucket: str, prefix: str) -> Iterator[ObjectTypeDef]:
    """Every object under the prefix, in no stated order. If one page does not hold them, folders are listed apart."""
    first = client.list_objects_v2(Bucket=bucket, Prefix=prefix)
    yield from first.get("Contents", [])
    if first.get("IsTruncated"):
        given = {item["Key"] for item in first.get("Contents", [])}
        yield from (item for item in _by_folders(client, bucket, prefix) if item["Key"] not in given)


def _by_folders(client: S3Client, bucket: str, prefix: str) -> Iterator[ObjectTypeDef]:
    """Descend to the first level that has several folders, and list those folders in parallel."""
    level = client.list_objects_v2(Bucket=bucket, Prefix=prefix, Delimiter="/")
    folders = list({each["Prefix"] for each in level.get("CommonPrefixes", [])})
    if level.get("IsTruncated") or len(folders) > _MOST_FOLDERS:
        yield from _side_by_side(client, bucket, [prefix])
        return
    yield from level.get("Contents", [])
    if len(folders) == 1:
        yield from _by_folders(client, bucket, folders[0])
    else:
        yield from _side_by_side(client, bucket, sorted(folders))


def _side_by_side(client: S3Client, bucket: str, prefixes: list[str]) -> Iterator[ObjectTypeDef]:
    """Page through the prefixes, `_PARALLEL` at a time. A next page is requested before the current page is yielded."""

    def page(prefix: str, token: str | None = None) -> ListObjectsV2OutputTypeDef:
        if token:
            return client.list_objects_v2(Bucket=bucket, Prefix=prefix, ContinuationToken=token)
        return client.list_objects_v2(Bucket=bucket, Prefix=prefix)

    waiting = iter(prefixes)
    with ThreadPoolExecutor(_PARALLEL) as threads:
        running = {threads.submit(page, prefix): prefix for prefix in itertools.islice(waiting, _PARALLEL)}
        while running:
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                reply = future.result()
                prefix = running.pop(future)
                if reply.get("IsTruncated"):
                    running[threads.submit(page, prefix, reply["NextContinuationToken"])] = prefix
                elif (following := next(waiting, None)) is not None:
                    running[threads.submit(page, following)] = following
                yield from reply.get("Contents", [])
