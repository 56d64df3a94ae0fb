import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter

from index.objects.opening import open_objects
from tests.command import contents, exported, refusal, result, run
from tests.photos import astronaut, encoded, folder_of_people, portrait, save, scene

pytestmark = pytest.mark.usefixtures("local_ray")


@pytest.fixture(scope="module")
def ingested(tmp_path_factory, local_ray):
    root = tmp_path_factory.mktemp("ingested")
    photos = folder_of_people(root / "photos")
    save(scene((500, 300), (portrait(5), (5, 5)), (portrait(4), (204, 94))), photos / "p4/José 山田 +%#.PNG")
    save(scene((200, 200)), photos / "wall.jpg")
    (photos / "p1/cut.jpg").write_bytes(encoded(astronaut())[:9000])
    (photos / "p1/empty.jpg").touch()
    (photos / "p1/clip.mp4").touch()
    Path(os.fsdecode(os.fsencode(photos) + b"/caf\xe9.jpg")).write_bytes(encoded(portrait(6)))
    gallery = photos / "gallery"
    return photos, gallery, result("ingest", photos, "--gallery", gallery, "--model", "dlib", "--labels", "folders")


@pytest.fixture
def photos(ingested, monkeypatch):
    """The shared source and its gallery, for tests that change neither."""
    monkeypatch.setenv("FACEDEX_GALLERY", str(ingested[1]))
    return ingested[0]


def test_every_photo_is_accounted_for(ingested, photos):
    summary = ingested[2]
    assert [summary[f"photos_{name}"] for name in ("seen", "processed", "failed", "without_faces")] == [11, 11, 3, 1]
    assert summary["failures"] == result("status")["failures"] == {"bad_name": 1, "corrupt": 1, "empty": 1}
    assert summary["files_skipped"]["video"] == 1
    rows = {Path(row["photo"]).name: row for row in exported("--photos")}
    assert (rows["wall.jpg"]["status"], rows["cut.jpg"]["status"], rows["1.jpg"]["status"]) == (
        "no_face",
        "failed",
        "ok",
    )
    assert "truncated" in rows["cut.jpg"]["error"]
    assert [result("status")[name] for name in ("photos", "faces", "identities", "unindexed_faces")] == [11, 8, 4, 8]


def test_only_the_main_face_takes_the_label(photos):
    faces = [face for face in exported() if "José" in face["photo"]]
    assert [(face["box"][0] > 190, face["identity"]) for face in faces] == [(False, None), (True, "p4")]
    assert np.linalg.norm(faces[0]["embedding"]) == pytest.approx(1)
    assert len({face["face_id"] for face in faces}) == 2


def test_the_same_command_again_changes_nothing(ingested, photos):
    before = contents(ingested[1])
    summary = result("ingest", f"{photos}/../photos/", "--model", "dlib", "--labels", "folders")
    assert (summary["photos_seen"], summary["photos_processed"]) == (11, 0)
    assert contents(ingested[1]) == before


def test_search_names_the_person_in_a_new_photo(photos, tmp_path):
    save(portrait(2, 3), tmp_path / "known.jpg")
    save(portrait(30), tmp_path / "stranger.jpg")
    results = result("search", "known.jpg", "stranger.jpg", photos / "wall.jpg", photos / "p1/cut.jpg", "--k", 3)[
        "results"
    ]
    known, stranger = (each["faces"][0]["hits"] for each in results[:2])
    assert [(hit["identity"], hit["match"]) for hit in known[:2]] == [("p2", True), ("p2", True)]
    assert Path(known[0]["photo"]).parent == photos / "p2"
    assert [hit["match"] for hit in stranger] == [False] * 3
    assert (results[2]["faces"], results[2]["error"], results[3]["faces"]) == ([], None, [])
    assert results[3]["error"].startswith("corrupt")
    assert "match  p2" in run("search", "known.jpg").out
    assert run("search", "absent.jpg").status == 1


def test_a_poor_probe_is_searched_and_its_fault_is_named(photos, tmp_path):
    save(astronaut().filter(ImageFilter.GaussianBlur(6)), tmp_path / "soft.jpg")
    (face,) = result("search", "soft.jpg")["results"][0]["faces"]
    assert (face["rejected"], len(face["hits"])) == ("blurry", 8)


def test_compare_works_with_and_without_a_gallery(photos, monkeypatch):
    assert result("compare", photos / "p1/1.jpg", photos / "p1/2.jpg")["match"]
    assert "No face" in refusal("compare", photos / "p1/1.jpg", photos / "wall.jpg")
    monkeypatch.delenv("FACEDEX_GALLERY")
    different = result("compare", photos / "p1/1.jpg", photos / "p2/1.jpg", "--model", "dlib")
    assert not different["match"]
    assert different["score"] < different["threshold"]


def test_another_model_is_refused_and_changes_nothing(ingested, photos):
    before = contents(ingested[1])
    for command in (("ingest", photos), ("search", photos / "p1/1.jpg")):
        assert "made with the model dlib" in refusal(*command, "--model", "sface")
    assert contents(ingested[1]) == before


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "sface"], "Cannot download"),
        (["--model", "nonesuch"], "no pack nonesuch"),
        (["--model", "dlib", "--labels", "absent.csv"], "absent.csv"),
        (["--model", "dlib", "--device", "cuda"], "--device"),
    ],
)
def test_a_run_that_cannot_start_leaves_no_gallery(ingested, gallery, flags, cause, monkeypatch):
    monkeypatch.setattr("index.gpus.visible", list)
    assert cause in refusal("ingest", ingested[0], *flags)
    assert "does not exist" in refusal("ingest", "absent", *flags)
    assert not Path(gallery).exists()


def test_a_changed_photo_replaces_its_faces_and_labels_change_without_embedding(tmp_path):
    photos = folder_of_people(tmp_path / "photos", people=3, photos=1)
    result("ingest", photos, "--model", "dlib", "--labels", "folders")
    before = exported()

    save(portrait(1, 2), photos / "p1/1.jpg")
    os.utime(photos / "p2/1.jpg")
    Path("labels.csv").write_text("photo,identity\np3/1.jpg,Carla\np9/1.jpg,Nobody\n")
    summary = result("ingest", photos, "--labels", "labels.csv")
    after = exported()
    assert [summary[name] for name in ("photos_processed", "photos_relabelled", "labels_unmatched")] == [1, 1, 1]
    assert [face["identity"] for face in after] == ["p1", "p2", "Carla"]
    assert [old["face_id"] == new["face_id"] for old, new in zip(before, after, strict=True)] == [False, True, True]
    assert result("status")["faces"] == 3


def test_a_new_quality_level_reprocesses_only_the_photos_that_it_affects(tmp_path):
    save(astronaut(), tmp_path / "photos/large.jpg")
    save(astronaut().resize((215, 215), Image.Resampling.LANCZOS), tmp_path / "photos/small.jpg")
    result("ingest", "photos", "--model", "dlib")
    summary = result("ingest", "photos", "--quality", "strict")
    assert (summary["photos_processed"], summary["rejections"]) == (1, {"too_small": 1})
    assert [(face["rejected"], face["embedding"] is None) for face in exported()] == [
        (None, False),
        ("too_small", True),
    ]
    assert result("ingest", "photos")["photos_processed"] == 0  # the gallery remembers its level


def test_a_copied_gallery_opens_in_its_new_place(ingested, gallery):
    shutil.copytree(ingested[1], gallery)
    result("reindex")
    assert result("search", ingested[0] / "p3/1.jpg")["results"][0]["faces"][0]["hits"][0]["score"] > 0.999


def test_bad_credentials_stop_the_run_before_any_photo_is_marked(seaweedfs, new_bucket, monkeypatch, gallery):
    source = new_bucket(seaweedfs)
    open_objects(source).put("a.jpg", encoded(portrait(1)))
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    assert "AWS_ACCESS_KEY_ID" in refusal("ingest", source, "--model", "dlib")
    assert not Path(gallery).exists()


@pytest.mark.gpu
def test_cuda_actors_store_the_faces_that_cpu_actors_do(ingested, photos, gallery, monkeypatch):
    def vectors(device):
        monkeypatch.setenv("FACEDEX_GALLERY", f"{gallery}-{device}")
        result("ingest", photos, "--model", "dlib", "--device", device)
        return np.array([face["embedding"] for face in exported()])

    assert (vectors("cuda") * vectors("cpu")).sum(axis=1).min() > 0.995
