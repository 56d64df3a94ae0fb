"""Documents with several pages, and paths with accents, through every step that follows an ingest."""

import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from index.objects.opening import open_objects
from schemas import tables
from tests.command import exported, hits, refusal, result
from tests.galleries import view_of
from tests.photos import encoded, portrait, save, scene
from workers.service.looking_up import source_of
from workers.service.pictures import crop_of


def test_faces_in_the_same_place_on_two_pages_stay_apart(photos, gallery):
    pages = [portrait(7), portrait(8).rotate(180), portrait(9)]
    (photos / "a.tif").write_bytes(encoded(scene((92, 112)), "TIFF", save_all=True, append_images=pages))
    result("ingest", photos)
    faces = {face["page"]: face for face in exported() if face["photo"].endswith(".tif")}
    assert sorted(faces) == [2, 3, 4]
    for page, person in ((2, 7), (3, 8)):
        Path("crop.jpg").write_bytes(crop_of(*source_of(view_of(open_objects(gallery)), faces[page]["face_id"])).jpeg)
        assert hits("crop.jpg")[0]["face_id"] == faces[page]["face_id"]
        crop, upright = (
            np.asarray(i.convert("L").resize((8, 8)), float) for i in (Image.open("crop.jpg"), portrait(person))
        )
        assert np.abs(crop - upright).mean() < np.abs(crop[::-1, ::-1] - upright).mean()

    result("label", "--face", faces[4]["face_id"], "--as", "Ana")
    assert result("erase", "--face", faces[2]["face_id"])["faces_erased"] == 1
    result("ingest", photos, "--min-face", 30)
    assert sorted((face["page"], face["identity"]) for face in exported() if face["page"]) == [(3, None), (4, "Ana")]


def test_photos_that_an_earlier_reader_got_nothing_from_are_read_again_once(photos, monkeypatch):
    save(scene((99, 99)), photos / "wall.jpg")
    with monkeypatch.context() as patch:
        patch.setattr("workers.ingest.enrolment.READER", tables.READER - 1)
        result("ingest", photos)
    assert [result("ingest", photos)["photos_embedded"] for _ in range(2)] == [1, 0]


@pytest.mark.parametrize("typed", ["NFC", "NFD"])
def test_composed_and_decomposed_accents_are_the_same_path(photos, typed):
    stored = save(portrait(7), photos / "Jose\u0301/caf\u00e9.jpg")
    path = unicodedata.normalize(typed, "photos/José/café.jpg")
    Path("labels.csv").write_text(f"photo,identity\n{path},Ana\n", encoding="utf-16")
    assert result("ingest", photos, "--labels", "labels.csv")["labels_unmatched"] == 0
    for prefix in (path, path.rpartition("/")[0] + "/"):
        assert [(hit["photo"], hit["identity"]) for hit in hits(stored, "--prefix", prefix)] == [(str(stored), "Ana")]
    assert "No photo" in refusal("search", stored, "--prefix", "photos/Jose")
    assert result("erase", "--photo", path)["faces_erased"] == 1
