"""Objects under an S3 prefix."""

import hashlib
import io
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import pyarrow as pa
from botocore import exceptions as boto

from index.objects.aws import aws_client, aws_errors, whole_body
from index.objects.bucket_listing import list_objects
from index.objects.interface import Entry
from schemas.errors import GalleryError, MissingObjectError, UsageError
from schemas.settings import NodeCache

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

_FETCHED_WHOLE = 2 << 20  # bytes; below this, one request beats several ranges


class Bucket:
    """`Objects` under an `s3://bucket/prefix`. Commits need a server that supports conditional writes."""

    def __init__(self, uri: str, cache: NodeCache | None = None) -> None:
        self._cache = cache
        self.name, _, prefix = uri.removeprefix("s3://").rstrip("/").partition("/")
        if not self.name:
            raise UsageError(f"{uri} names no bucket. Write s3://bucket/prefix.")
        self.prefix = f"{prefix}/" if prefix else ""
        self.uri = f"s3://{self.name}/{prefix}".rstrip("/")
        self._honours_conditions = False

    @property
    def _client(self) -> S3Client:
        client: S3Client = aws_client("s3")
        return client

    def get(self, key: str) -> bytes:
        with self._request(key, "read") as full_key:
            return whole_body(partial(self._client.get_object, Bucket=self.name, Key=full_key))

    def stat(self, key: str) -> Entry | None:
        with suppress(MissingObjectError), self._request(key, "read") as full_key:
            found = self._client.head_object(Bucket=self.name, Key=full_key)
            return Entry(key, found["ContentLength"], found["ETag"].strip('"'))
        return None

    def open(self, key: str, size: int) -> pa.NativeFile:
        if size <= _FETCHED_WHOLE:
            return pa.BufferReader(self.get(key))

        def fetch(start: int, stop: int) -> bytes:
            with self._request(key, "read") as full_key:
                span = f"bytes={start}-{stop - 1}"
                return whole_body(partial(self._client.get_object, Bucket=self.name, Key=full_key, Range=span))

        return pa.PythonFile(_RangeReader(fetch, size), mode="r")

    def download(self, key: str, target: Path) -> None:
        with self._request(key, "read") as full_key:
            self._client.download_file(self.name, full_key, str(target))

    def local_path(self, key: str) -> None:
        return None

    def cache_folder(self) -> Path | None:
        name = hashlib.sha256(self.uri.encode()).hexdigest()[:32]
        return self._cache.path / "shards" / name if self._cache else None

    def put(self, key: str, data: bytes) -> None:
        with self._request(key, "write") as full_key:
            self._client.put_object(Bucket=self.name, Key=full_key, Body=data)

    def put_new(self, key: str, data: bytes) -> None:
        self._put_if_absent(key, data)  # a refusal means that an earlier try of this request has landed

    def put_file(self, key: str, path: Path) -> None:
        with self._request(key, "write") as full_key:
            self._client.upload_file(str(path), self.name, full_key)

    def create(self, key: str, data: bytes) -> bool:
        if not self._honours_conditions:
            self._prove_conditions(f"{key}.probe-{uuid.uuid4().hex}")
        return self._put_if_absent(key, data)

    def copy(self, key: str, new_key: str) -> None:
        with self._request(key, "copy") as full_key:
            self._client.copy({"Bucket": self.name, "Key": full_key}, self.name, self.prefix + new_key)

    def delete(self, key: str) -> None:
        with self._request(key, "delete") as full_key:
            self._client.delete_object(Bucket=self.name, Key=full_key)

    def entries(self, prefix: str = "") -> Iterator[Entry]:
        with self._request(prefix, "list") as full_prefix:
            for item in list_objects(self._client, self.name, full_prefix):
                if not item["Key"].endswith("/"):  # consoles show these as folders
                    yield Entry(item["Key"][len(self.prefix) :], item["Size"], item["ETag"].strip('"'))

    def keys_after(self, key: str) -> list[str]:
        folder = key.rpartition("/")[0] + "/"
        with self._request(folder, "list") as full_prefix:
            paginator = self._client.get_paginator("list_objects_v2")
            pages = paginator.paginate(Bucket=self.name, Prefix=full_prefix, StartAfter=self.prefix + key)
            return [item["Key"][len(self.prefix) :] for page in pages for item in page.get("Contents", [])]

    def drop_history(self, prefix: str, in_use: Callable[[], tuple[str, ...]]) -> None:
        with self._request(prefix, "purge") as full_prefix:
            client = self._client
            self._abort_uploads(client, full_prefix, in_use)
            if client.get_bucket_versioning(Bucket=self.name).get("Status"):
                self._delete_old_versions(client, full_prefix)

    def _abort_uploads(self, client: S3Client, full_prefix: str, in_use: Callable[[], tuple[str, ...]]) -> None:
        """Abort the unfinished multipart uploads, except under the prefixes that are in use."""
        pages = client.get_paginator("list_multipart_uploads").paginate(Bucket=self.name, Prefix=full_prefix)
        uploads = [upload for page in pages for upload in page.get("Uploads", [])]
        spared = in_use() if uploads else ()
        for upload in uploads:
            key = upload["Key"][len(self.prefix) :]
            if not key.startswith(spared):
                client.abort_multipart_upload(Bucket=self.name, Key=upload["Key"], UploadId=upload["UploadId"])

    def _delete_old_versions(self, client: S3Client, full_prefix: str) -> None:
        pages = list(client.get_paginator("list_object_versions").paginate(Bucket=self.name, Prefix=full_prefix))
        for page in pages:
            for version in page.get("Versions", []):
                if not version["IsLatest"]:
                    client.delete_object(Bucket=self.name, Key=version["Key"], VersionId=version["VersionId"])
        # Delete markers go last, or the version under a marker would come back.
        for page in pages:
            for marker in page.get("DeleteMarkers", []):
                client.delete_object(Bucket=self.name, Key=marker["Key"], VersionId=marker["VersionId"])

    def _put_if_absent(self, key: str, data: bytes) -> bool:
        with self._request(key, "write") as full_key:
            try:
                self._client.put_object(Bucket=self.name, Key=full_key, Body=data, IfNoneMatch="*")
            except boto.ClientError as error:
                if error.response["Error"]["Code"] == "PreconditionFailed":
                    return False
                raise
        return True

    def _prove_conditions(self, key: str) -> None:
        """Raise if the server ignores If-None-Match, which would let two jobs overwrite each other's commits."""
        self.put_new(key, b"probe")
        overwritten = self._put_if_absent(key, b"probe")
        self.delete(key)
        if overwritten:
            raise GalleryError(
                f"The server behind {self.uri} ignores If-None-Match, so commits could be lost. "
                "Use one with conditional writes, such as AWS S3 or SeaweedFS 4.18."
            )
        self._honours_conditions = True

    @contextmanager
    def _request(self, key: str, action: str) -> Iterator[str]:
        """Yield the key's full name in the bucket, and turn boto3's errors in the block into facedex's errors."""
        with aws_errors(f"Cannot {action} {self.uri}/{key}"):
            yield self.prefix + key


class _RangeReader(io.RawIOBase):
    """A seekable file whose every read is one ranged request."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int) -> None:
        self._fetch = fetch
        self._size = size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int = -1) -> bytes:
        stop = self._size if size < 0 else min(self._size, self._position + size)
        data = self._fetch(self._position, stop) if stop > self._position else b""
        self._position += len(data)
        return data
