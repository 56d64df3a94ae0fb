"""Choosing the back end for a location."""

import re
from pathlib import Path

from index.objects.folder import Folder
from index.objects.interface import Objects
from schemas.errors import UsageError
from schemas.settings import NodeCache, Settings


def open_gallery(settings: Settings) -> Objects:
    """Open the location of the gallery that the settings name, whether or not a gallery exists there yet."""
    return open_objects(settings.gallery, settings.node_cache)


def open_objects(uri: str, cache: NodeCache | None = None) -> Objects:
    """A folder or an S3 prefix. Only a gallery in a bucket needs `cache`, for local copies of its index files."""
    if uri.startswith("s3://"):
        from index.objects.bucket import Bucket  # boto3 is slow to import

        return Bucket(uri, cache)
    if re.match(r"\w+://", uri):
        raise UsageError(f"Cannot use {uri}. Give a folder or s3://bucket/prefix.")
    return Folder(Path(uri))
