from pathlib import Path

import numpy as np

from benchmarks.synthetic import Faces
from tests.command import exported, hits, identities, refusal, result, run
from tests.galleries import add, build, create
from tests.photos import encoded, portrait, save


def test_a_face_keeps_its_label_through_every_kind_of_ingest(photos):
    result("reindex")
    first, second, *_ = exported()
    assert result("label", "--face", first["face_id"], "--as", " Ana  Lima ")["faces_labelled"] == 1
    result("label", "--face", second["face_id"], "--as", "")
    assert hits(photos / "p1/1.jpg")[0]["identity"] == "Ana Lima"

    Path("labels.csv").write_text("photo,identity\np1/1.jpg,Other\np1/2.jpg,Other\n")
    result("ingest", photos, "--labels", "labels.csv")
    result("ingest", photos, "--min-face", 30)
    assert exported()[0]["face_id"] == first["face_id"]
    (photos / "p1/1.jpg").write_bytes(encoded(portrait(1, 1), quality=70))
    result("ingest", photos, "--labels", "folders")
    assert identities()[:2] == [("p1/1.jpg", "Ana Lima"), ("p1/2.jpg", None)]

    save(portrait(20), photos / "p1/1.jpg")  # someone else
    result("ingest", photos, "--labels", "folders")
    assert identities()[0] == ("p1/1.jpg", "p1")


def test_a_merge_holds_for_photos_that_come_later(photos):
    assert result("label", "--identity", "p2", "--as", "p1", "--yes")["faces_labelled"] == 2
    save(portrait(2, 3), photos / "p2/3.jpg")
    assert result("ingest", photos, "--labels", "folders")["photos_relabelled"] == 0
    assert [name for _, name in identities()] == ["p1"] * 5 + ["p3"] * 2
    assert result("status")["identities"] == 2


def test_a_rename_states_its_rule_which_can_be_listed_and_removed(photos):
    assert "says 'p1' means 'Ana'" in result("label", "--identity", "p1", "--as", "Ana")["rule"]
    result("label", "--identity", "Ana", "--as", "Ana Lima")
    assert result("label", "--rules")["rules"] == [{"label": old, "identity": "Ana Lima"} for old in ("Ana", "p1")]
    assert "p1 means Ana Lima" in run("label", "--rules").out

    assert result("label", "--forget", "p1")["rules"] == [{"label": "Ana", "identity": "Ana Lima"}]
    assert "no rule" in refusal("label", "--forget", "p1")
    save(portrait(1, 3), photos / "p1/3.jpg")
    result("ingest", photos, "--labels", "folders")
    assert [name for _, name in identities()][:3] == ["p1"] * 3


def test_merging_identities_whose_faces_do_not_match_needs_a_yes(photos):
    save(portrait(2, 3), photos / "p1/wrong.jpg")
    save(portrait(3, 3), photos / "p3 again/1.jpg")
    result("ingest", photos, "--labels", "folders")
    before = identities()
    message = refusal("label", "--identity", "p1", "--as", "p2")
    assert ("1 of 3" in message, "--yes" in message) == (True, True)
    assert (identities(), result("label", "--rules")["rules"]) == (before, [])
    assert result("label", "--identity", "p3 again", "--as", "p3")["faces_labelled"] == 1


def test_two_names_can_be_swapped(photos):
    for old, new in (("p1", "spare"), ("p2", "p1"), ("spare", "p2")):
        result("label", "--identity", old, "--as", new)
    result("ingest", photos, "--labels", "folders")
    assert [name for _, name in identities()] == ["p2", "p2", "p1", "p1", "p3", "p3"]


def test_what_is_not_there_cannot_be_labelled(photos):
    assert "no identity 'nobody'" in refusal("label", "--identity", "nobody", "--as", "x")
    assert "no face 123" in refusal("label", "--face", exported()[0]["face_id"], "--face", "123", "--as", "x")
    assert "either" in refusal("label", "--as", "x", status=2)
    assert "erase" in refusal("label", "--identity", "p1", "--as", " ", status=2)
    assert identities()[0][1] == "p1"


def test_review_reports_a_wrong_label_and_a_double_enrolment_until_they_are_fixed(gallery):
    people, vectors = Faces(128).block(0, 800)
    names = [f"person {person}" for person in people]
    names[0] = "person 7"
    names[40:42] = ["alias"] * 2
    vectors[40:44] = vectors[40:44].mean(axis=0) + vectors[40:44]
    add(objects := create(gallery, 128), vectors / np.linalg.norm(vectors, axis=1, keepdims=True), identities=names)
    build(objects)
    for _ in range(2):
        summary = result("cleanup")
        worst = summary["misfit_faces"][0]
        assert (worst["photo"], worst["identity"], worst["suggested"]) == ("/photos/0.jpg", "person 7", "person 0")
        assert len(summary["misfit_faces"]) < 5
        assert [pair["identities"] for pair in summary["same_person"]] == [["alias", "person 10"]]
    assert summary["faces_examined"] == 0
    assert "alias and person 10" in run("cleanup").out

    result("label", "--face", worst["face_id"], "--as", worst["suggested"])
    result("label", "--identity", "alias", "--as", "person 10")
    summary = result("cleanup")
    assert (summary["same_person"], [each for each in summary["misfit_faces"] if each["suggested"]]) == ([], [])
