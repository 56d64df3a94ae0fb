"""A gallery of each format must open, whole, in every later release. Never regenerate the archives."""

import shutil
from pathlib import Path

import numpy as np

from index.objects.opening import open_objects
from index.search.filters import Filter
from tests.command import exported, result
from tests.galleries import add, searcher


def test_a_format_1_gallery_opens_and_can_be_extended(gallery):
    """It has the axes of an 8-d space: 0 to 5 in an IVF-PQ release and 6 and 7 in the tail, among 150 others.

    Axis 1 is erased, axis 5 has a copy, `x` is renamed to `d`, and one of the others is deleted.
    """
    shutil.unpack_archive(Path(__file__).parents[2] / "store/format-1.zip", gallery)
    objects, axes = open_objects(gallery), np.eye(8, dtype=np.float32)
    status = result("status")
    assert [status[name] for name in ("faces", "deleted_photos", "unindexed_faces", "index")] == [157, 1, 2, "ivf-pq"]
    assert result("check")["ok"]

    hits = [each.hits[0] for each in searcher(objects).search(axes, 1, 0.01)]
    expected = [(f"/photos/{row}.jpg", "aabbccdd"[row]) for row in range(8) if row != 1]
    assert [(hit.photo, hit.identity) for hit in hits if hit.score > 0.999] == expected
    assert [copy.photo for copy in hits[5].copies] == ["/photos/8.jpg"]

    narrowed = searcher(objects).search(axes[:1], 5, 0.01, Filter(identities=("b",)))
    assert {hit.photo for hit in narrowed[0].hits} == {"/photos/2.jpg", "/photos/3.jpg"}

    before = exported()
    add(objects, axes, identities="aabbccxx")  # nothing is new, so ids, markers and aliases are still derived alike
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert [face | {"person_id": None, "person_name": None} for face in exported()] == before


def test_a_format_2_gallery_opens_and_can_be_extended(gallery):
    """It has four faces near each of the axes 0 to 5 of a 64-d space, one of them named, among 298 others.

    Those are people in an IVF-PQ release, and axes 6 and 7 are in the tail. Axis 1 is erased, axis 5 has a copy, `x` is
    renamed to `e`, and some files are listed in manifests.
    """
    shutil.unpack_archive(Path(__file__).parents[2] / "store/format-2.zip", gallery)
    objects, axes = open_objects(gallery), np.eye(64, dtype=np.float32)[:8]
    status = result("status")
    assert [status[name] for name in ("faces", "duplicate_faces", "unindexed_faces", "index")] == [321, 1, 2, "ivf-pq"]
    assert result("check")["ok"]
    people = result("people", "--limit", 5)["people"]
    assert {person["name"]: person["faces"] for person in people} == {"a": 4, "c": 4, "d": 4, "e": 4, "f": 5}

    found = searcher(objects).search(axes, 10, 0.01)
    names = [[hit.person_name or hit.identity for hit in each.hits if hit.score > 0.8] for each in found]
    assert names == [[*"aaaa"], [], [*"cccc"], [*"dddd"], [*"eeee"], [*"ffff"], ["g"], ["h"]]

    before = [(face["face_id"], face["identity"]) for face in exported()]
    add(objects, axes[:6], identities="abcdxf", folder="/named")
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    assert [(face["face_id"], face["identity"]) for face in exported()] == before
