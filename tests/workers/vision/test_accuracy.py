"""Floors on real photos, which catch a change that buys speed with accuracy."""

import json

import numpy as np
import pytest

from schemas.boxes import overlaps
from schemas.options import Quality
from workers.vision.photo import Photo


@pytest.mark.parametrize(("pack", "floor"), [("mobilefacenet", 0.93), ("dlib", 0.85)])
def test_scene_faces_of_40_px_and_up_are_found(request, test_data, pack, floor):
    pipeline, found = request.getfixturevalue(pack), []
    for name, boxes in json.loads((test_data / "data/scenes-boxes.json").read_text()).items():
        wanted = np.array([(x, y, x + w, y + h) for x, y, w, h in boxes if min(w, h) >= 40], np.float32)
        if len(wanted):
            (faces,) = pipeline.detect([Photo((test_data / "data/scenes" / name).read_bytes())])
            found += list(overlaps(wanted, faces.boxes).max(axis=1, initial=0) >= 0.5)
    assert np.mean(found) >= floor


def test_two_photos_of_one_person_stay_as_close_as_they_were(mobilefacenet, test_data):
    people = (sorted(folder.iterdir())[:2] for folder in sorted((test_data / "data/lfw").iterdir()))
    paths = [path for photos in people if len(photos) == 2 for path in photos][:400]
    results = list(mobilefacenet.process((path.read_bytes() for path in paths), Quality.STANDARD, embed_rejected=True))
    vectors = np.array([faces.vectors[0] for faces in results])
    assert np.mean([faces.rejected[0] is None for faces in results]) >= 0.99
    assert (vectors[::2] * vectors[1::2]).sum(axis=1).mean() > 0.63
