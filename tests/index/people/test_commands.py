"""Listing, naming, exporting and erasing people, as users do."""

import shlex
import shutil
from datetime import date
from pathlib import Path
from unittest.mock import ANY

import numpy as np
import pytest
from PIL import ExifTags, Image

from facedex import Gallery
from index.objects.opening import open_objects
from index.people.bars import Bars
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import keys_of
from tests.command import contents, exported, hits, refusal, result, run
from tests.galleries import NAME, add, create, traces, view_of
from tests.index.people.test_grouping import FACES, VECTORS, photos_of
from tests.people import group, people_of
from tests.photos import encoded, portrait, save, scene


def dated(image, path, taken):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.DateTimeOriginal] = taken
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(encoded(image, exif=exif))


@pytest.fixture
def archive(tmp_path, no_ray):
    """No labels. One person has five photos from 2015 to 2019, and another three; an undated photo shows both."""
    root = tmp_path / "archive"
    for person, count in ((2, 5), (5, 3)):
        for number in range(1, count + 1):
            dated(portrait(person, number), root / f"p{person}/{number}.jpg", f"{2014 + number}:06:30 12:00:00")
    save(scene((400, 200), (portrait(2, 6), (32, 32)), (portrait(5, 6), (224, 32))), root / "both.jpg")
    for person in (2, 5):
        save(portrait(person, 7), tmp_path / f"probe-{person}.jpg")
    assert result("ingest", root, "--model", "dlib")["faces_grouped"] == 10
    return root


def ids():
    return [person["person_id"] for person in result("people")["people"]]


def listed(*flags):
    return ["/".join(Path(each["photo"]).parts[-2:]) for each in result("photos", *flags)["photos"]]


def face_in(photo):
    return next(face["face_id"] for face in exported() if face["photo"].endswith(photo))


def carry_out(command):
    return result(*shlex.split(command)[1:])


def test_one_label_names_a_persons_photos_now_and_later(archive):
    first, second = ids()
    assert [person["photos"] for person in result("people")["people"]] == [6, 4]
    assert result("label", "--face", face_in("p2/3.jpg"), "--as", "Ana")["people"][0]["person_id"] == first
    save(portrait(2, 8), archive / "later.jpg")
    result("ingest", archive)
    matches = [hit for hit in hits("probe-2.jpg") if hit["match"]]
    assert {(hit["person_id"], hit["person_name"]) for hit in matches} == {(first, "Ana")}
    assert (len(matches), sum(bool(hit["identity"]) for hit in matches)) == (7, 1)
    assert [hit["person_id"] for hit in hits("probe-2.jpg", "--per-identity")] == [first, second]
    assert [person["person_id"] for person in result("people", "--unnamed")["people"]] == [second]
    text = run("search", "probe-2.jpg", "--k", 3).out
    assert all(each in text for each in ("Ana?", first, matches[0]["face_id"], "More faces match"))
    for flags, more in ((["--k", 6], True), (["--k", 7], False), (["--k", 1, "--per-identity"], False)):
        assert result("search", "probe-2.jpg", *flags)["results"][0]["faces"][0]["more_matches"] is more
    result("label", "--face", face_in("p2/3.jpg"), "--as", "")
    assert [(person["person_id"], person["name"]) for person in result("people")["people"]] == [
        (first, None),
        (second, None),
    ]


def test_photos_are_listed_by_people_dates_prefix_and_probes(archive):
    first, second = ids()
    everything = [*(f"p2/{number}.jpg" for number in range(1, 6)), "archive/both.jpg"]
    assert listed("--person", first) == listed("--like", "probe-2.jpg") == everything
    assert listed("--like", "probe-2.jpg", archive / "p2/1.jpg") == everything
    assert listed("--person", first, "--person", second) == ["archive/both.jpg"]
    assert listed("--like", "probe-2.jpg", "--like", "probe-5.jpg") == ["archive/both.jpg"]
    assert listed("--person", first, "--after", "2016", "--before", "2018-06-30") == ["p2/2.jpg", "p2/3.jpg"]
    assert listed("--after", "2017-06", "--prefix", "archive/p5") == ["p5/3.jpg"]
    outcome = run("photos", "--person", second, "--before", "2016")
    assert (outcome.out, "1 more photo(s) have no date" in outcome.errors) == (f"{archive}/p5/1.jpg\n", True)
    (found,) = Gallery().photos(person=second, after=date(2017, 1, 1)).photos
    assert found.taken.isoformat() == "2017-06-30T12:00:00"
    assert "2019-06-30" in refusal("photos", "--after", "30/06/2019", status=2)
    assert "No date" in refusal("photos", "--after", "2019", "--before", "2019", status=2)


def test_a_misspelt_name_or_prefix_is_an_error_that_offers_the_right_one(archive):
    result("label", "--person", ids()[0], "--as", "Ana Lima")
    commands = "photos --person", "erase --person", "erase --identity", "export a.parquet --person"
    for command in (*commands, "search probe-2.jpg --identity", "label --as Bo --identity"):
        assert "Did you mean 'Ana Lima'?" in refusal(*command.split(), "ana lina")
    for command in (["photos"], ["search", "probe-2.jpg"]):
        assert f"Did you mean '{archive}'?" in refusal(*command, "--prefix", "archve")
    assert "quotes" in refusal("photos", "--person", "Ana", "Lima", status=2)


def test_corrections_and_ids_outlast_regrouping_moves_and_deletion(archive, tmp_path):
    first, second = ids()
    result("label", "--person", first, "--as", "Ana")
    assert result("label", "--person", second, "--as", "Ana")["people"][0]["person_id"] == first
    assert result("label", "--face", face_in("p2/2.jpg"), "--not", "Ana")["faces_taken_out"] == 1
    moved = tmp_path / "moved"
    steps = [
        lambda: result("group", "--full"),
        lambda: result("ingest", archive.rename(moved)),
        lambda: (
            shutil.move(moved / "p2", tmp_path / "away"),
            result("ingest", moved),
            shutil.move(tmp_path / "away", moved / "p2"),
            result("ingest", moved),
        ),
        lambda: result("cleanup", "--grace", "0s"),
        lambda: result("group", "--full"),
    ]
    for step in steps:
        step()
        assert listed("--person", second) == listed("--person", "Ana")
        assert (len(listed("--person", first)), "p2/2.jpg" in listed("--person", first)) == (8, False)
        people_of(open_objects(str(tmp_path / "gallery")))


def test_an_export_holds_one_persons_faces_and_no_bystanders(archive):
    result("label", "--person", ids()[1], "--as", "Bo")
    faces = exported("--person", "Bo")
    assert [(face["person_id"], face["person_name"]) for face in faces] == [(ids()[1], "Bo")] * 4
    assert [photo["taken"] and photo["taken"].year for photo in exported("--person", "Bo", "--photos")] == [
        None,
        2015,
        2016,
        2017,
    ]


@pytest.mark.parametrize("way", ["person", "like", "identity"])
def test_a_person_is_previewed_and_then_erased_from_every_byte(archive, gallery, way):
    first, second = ids()
    result("label", "--person", first, "--as", NAME)
    vectors = np.array([face["embedding"] for face in exported("--person", first)], np.float32)
    (archive / "p2/5.jpg").unlink()
    result("ingest", archive)
    result("reindex")
    flags = {
        "person": ["--person", NAME],
        "like": ["--like", "probe-2.jpg", archive / "p2/1.jpg"],
        "identity": ["--identity", NAME, "--yes", "--dry-run"],
    }[way]
    before = contents(gallery)
    preview = result("erase", *flags)
    assert (preview["faces_erased"], len(preview["would_erase"]), contents(gallery)) == (0, 6, before)
    receipt = carry_out(preview["next_command"])
    assert receipt["face_ids"] == sorted(face["face_id"] for face in preview["would_erase"])
    assert (receipt["may_remain"], receipt["next_command"], ids()) == (0, None, [second])
    assert result("cleanup", "--grace", "0s")["erasures_purged"]
    mean = vectors.mean(axis=0)
    assert traces(contents(gallery), [*vectors, mean, vectors.sum(axis=0), mean / np.linalg.norm(mean)]) == []
    assert result("ingest", archive)["faces_accepted"] == 0


def test_erasing_an_identity_leaves_the_guesses_and_leads_with_the_command_for_them(archive, gallery):
    first, second = ids()
    result("label", "--person", first, "--as", NAME)
    lines = run("erase", "--identity", NAME).out.splitlines()
    assert lines[0].startswith("5 face(s) that were not erased")
    result("cleanup", "--grace", "0s")
    assert traces(contents(gallery), []) == []
    assert carry_out(lines[6].partition("then: ")[2])["faces_erased"] == 5
    assert ids() == [second]


def test_a_persons_erasure_takes_ungrouped_matches_and_spares_whom_users_told_apart(gallery):
    add(objects := create(gallery, 256), VECTORS)
    his = photos_of(FACES.strangers(1), 12)
    add(objects, his[:9], folder="/his")
    group(objects)
    person = ids()[0]
    result("label", "--face", face_in("/his/0.jpg"), "--not", person)
    add(objects, his[9:10], identities=["his brother"], folder="/brother")
    add(objects, his[10:], folder="/new")
    receipt = result("erase", "--person", person, "--yes")
    assert receipt["source_photos"] == [*(f"/his/{row}.jpg" for row in range(1, 9)), "/new/0.jpg", "/new/1.jpg"]
    assert {"/brother/0.jpg", "/his/0.jpg"} <= {hit["photo"] for hit in receipt["likely_appearances"]}


def test_cleanup_suggests_a_likely_merge_until_it_is_settled(gallery):
    add(objects := create(gallery, 256), VECTORS)
    one, other = FACES.strangers(2)
    group(objects)
    other = other - (other @ one) * one
    likeness = (Bars(view_of(objects).snapshot).least_score + 0.02) / 0.9**2  # just enough for the two to be compared
    add(objects, photos_of(one, 8, 0.9), folder="/young")
    add(objects, photos_of(likeness * one + np.sqrt(1 - likeness**2) * other, 6, 0.9, 1), folder="/old")
    group(objects)
    young, old = ids()[:2]

    def suggested():
        return [[person["person_id"] for person in merge["people"]] for merge in result("cleanup")["likely_merges"]]

    assert [young, old] in suggested()
    assert [young, old] in suggested()
    for person in (young, old):
        result("label", "--person", person, "--as", "Ana")
    assert [young, old] not in suggested()


def test_photos_that_were_stored_without_dates_get_them_with_no_embedding(archive, gallery):
    def forget_dates(view):
        draft = Draft(view)
        for record in draft.records(keys_of(photo["photo"] for photo in exported("--photos"))):
            record.row.update(taken=None, dated=None)
        return draft.edit(), None

    before = exported("--photos"), exported()
    with Job(open_objects(gallery)) as job:
        job.apply(forget_dates)
    assert listed("--after", "2000") == []
    assert result("ingest", archive)["photos_embedded"] == 0
    assert (exported("--photos"), exported()) == before


@pytest.mark.parametrize("flags", [["--person", NAME, "--yes"], ["--identity", NAME, "--yes"], ["--identity", NAME]])
def test_an_erasure_reaches_a_person_whose_photos_are_all_deleted(archive, gallery, flags):
    result("label", "--person", ids()[0], "--as", NAME)
    vectors = [face["embedding"] for face in exported("--person", NAME)]
    shutil.rmtree(archive / "p2")
    (archive / "both.jpg").unlink()
    result("ingest", archive)
    receipt = result("erase", *flags)
    if "--yes" not in flags:
        assert receipt["may_remain"] == 5
        carry_out(receipt["next_command"])
    result("cleanup", "--grace", "0s")
    assert traces(contents(gallery), vectors) == []


def test_a_face_that_was_taken_out_stays_out_when_a_later_copy_stands_for_it(archive):
    first = ids()[0]
    before = listed("--person", first)
    save(portrait(2, 8).resize((69, 84), Image.Resampling.LANCZOS), archive / "small.jpg")
    result("ingest", archive)
    assert result("label", "--face", face_in("small.jpg"), "--not", first)["faces_taken_out"] == 1
    save(portrait(2, 8), archive / "large.jpg")
    result("ingest", archive)
    assert result("cleanup")["duplicates_folded"] == 1
    assert [face["copy_of"] for face in exported() if face["copy_of"]] == [face_in("large.jpg")]
    result("group", "--full")
    assert listed("--person", first) == before
    assert len(ids()) == 3


@pytest.mark.parametrize("undo", ["as the doubt says", "by taking the name away"])
def test_a_doubtful_merge_says_so_and_undoing_it_restores_both_ids(archive, undo):
    first, second = ids()
    before = [listed("--person", person) for person in (first, second)]
    assert "no name" in refusal("label", "--person", second, "--as", first, status=2)
    assert result("label", "--person", first, "--as", "Ana")["doubt"] is None
    assert result("people")["all_grouped"]
    doubt = result("label", "--person", second, "--as", first)["doubt"]
    assert ids() == [first]
    if undo == "as the doubt says":
        carry_out(doubt.partition("undo that: ")[2])
    else:
        result("label", "--person", "Ana", "--as", "")
    assert [listed("--person", person) for person in (first, second)] == before


def test_retention_says_which_grouped_faces_it_left(archive):
    first = ids()[0]
    result("label", "--person", first, "--as", "Ana")
    summary = result("cleanup", "--unseen-for", "0s")
    assert summary["identities_removed"] == 1
    assert summary["people_left_unnamed"] == [
        {"person_id": first, "name": None, "faces": 5, "photos": 5, "face_id": ANY}
    ]


def test_an_export_and_a_listing_warn_of_faces_that_wait_to_be_grouped(archive, monkeypatch):
    monkeypatch.setenv("FACEDEX_GROUPING", "off")
    save(portrait(2, 8), archive / "later.jpg")
    result("ingest", archive)
    for command in (["export", "a.parquet", "--person", ids()[0]], ["photos", "--person", ids()[0]], ["people"]):
        assert "not been grouped" in run(*command).errors
