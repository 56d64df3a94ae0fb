"""A gallery that format 1 wrote must open, whole, in every later release. Never regenerate the archive."""

import shutil
from pathlib import Path

import numpy as np

from index.status import gallery_status
from index.store.objects import open_objects
from tests.galleries import add, build, searcher, view_of


def test_a_format_1_gallery_opens_and_can_be_extended(gallery):
    """It holds the axes of an 8-d space: 0 to 5 in a release, 6 and 7 in the tail, and 1 removed."""
    shutil.unpack_archive(Path(__file__).with_name("format-1.zip"), gallery)
    objects, axes = open_objects(gallery), np.eye(8, dtype=np.float32)
    status = gallery_status(view_of(objects), 0.01)
    assert (status.faces, status.identities, status.shards, status.unindexed_faces) == (7, 4, 1, 2)

    hits = [result.hits[0] for result in searcher(objects).search(axes, 1, 0.01)]
    expected = [(f"/photos/{row}.jpg", "aabbccdd"[row]) for row in range(8) if row != 1]
    assert [(hit.photo, hit.identity) for hit in hits if hit.match] == expected

    add(objects, axes)  # only the removed face is new, which shows that ids are still derived alike
    assert build(objects).faces == 8
