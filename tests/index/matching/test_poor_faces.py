"""Faces that the embedder cannot read resemble each other, and must not match for it."""

import io
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, ImageFilter, ImageOps

from benchmarks.synthetic import Faces, unit
from index.matching import matcher as matching
from index.matching.calibration import recalibrate
from index.matching.crowds import find_crowds
from index.matching.matcher import Matcher
from index.tables.job import Job
from tests.command import exported, refusal, result, run
from tests.galleries import add, build, create, searcher, view_of
from tests.photos import encoded, folder_of_people, portrait, save

FACES = Faces(256)
PEOPLE, VECTORS = FACES.block(0, 2000)
STRANGERS = FACES.strangers(2001)
FOG = STRANGERS[-1]


def fogged(vectors, least=0.5, most=0.85):
    """As an embedder gives poor faces: drawn towards one direction, some more and some less."""
    pull = np.random.default_rng(len(vectors)).uniform(least, most, (len(vectors), 1)).astype(np.float32)
    return unit(pull * FOG + np.sqrt(1 - pull**2) * vectors)


def with_poor_faces(gallery, names=None):
    add(objects := create(gallery, 256), VECTORS, identities=PEOPLE)
    add(objects, fogged(STRANGERS[:300], 0.3), folder="/poor", identities=names)
    with Job(objects) as job:
        recalibrate(job, finished=True)
    return objects


@pytest.mark.parametrize("indexed", [False, True])
def test_imported_poor_faces_attract_no_stranger_and_crowd_out_no_mate(gallery, indexed):
    objects = with_poor_faces(gallery)
    if indexed:
        build(objects)
    poor = fogged(STRANGERS[1000:1500])
    assert np.mean((poor @ fogged(STRANGERS[:300], 0.3).T).max(axis=1) > 0.5) > 0.5
    assert np.mean([each.hits[0].match for each in searcher(objects).search(poor, 1, 0.01)]) <= 0.01
    assert np.mean([each.hits[0].match for each in searcher(objects).search(STRANGERS[500:2000], 1, 0.01)]) <= 0.013

    people, mates = FACES.mated_probes(200, 2000)
    assert np.mean([each.hits[0].match for each in searcher(objects).search(mates, 1, 0.01)]) > 0.95
    hazy = fogged(mates, 0.4, 0.5)
    for per_identity in (False, True):
        results = searcher(objects).search(hazy, 3, 0.01, per_identity=per_identity)
        readable = [(each, str(person)) for each, person in zip(results, people, strict=True) if not each.unreadable]
        assert len(readable) > 50
        assert np.mean([each.hits[0].identity == person for each, person in readable]) > 0.97
        assert all(hit.score >= each.threshold for each in results for hit in each.hits if hit.match)


def test_a_poor_face_says_so_keeps_its_cosines_and_still_finds_itself(gallery):
    stored = fogged(STRANGERS[:300], 0.3)
    worst = int((stored @ FOG).argmax())
    (found,) = searcher(with_poor_faces(gallery)).search(stored[worst, None], 3, 0.01)
    assert (found.unreadable, found.hits[0].photo) == (True, f"/poor/{worst}.jpg")
    assert [hit.match for hit in found.hits] == [True, False, False]
    assert found.hits[1].score == pytest.approx(np.sort(stored @ stored[worst])[-2], abs=1e-5)


def test_cleanup_takes_poor_faces_neither_for_one_person_nor_for_copies(gallery):
    objects = with_poor_faces(gallery, [f"poor {number}" for number in range(300)])
    add(objects, fogged(STRANGERS[400:410], 0.995, 0.996), folder="/blank")
    summary = result("cleanup")
    assert (summary["same_person"], summary["duplicates_folded"]) == ([], 0)


@pytest.mark.parametrize("photos", [12, 100, 1500])
def test_a_person_with_many_photos_and_no_label_is_no_crowd(photos):
    likeness = np.clip(np.random.default_rng(0).normal(0.78, 0.14, (photos, 1)), 0.2, 0.97).astype(np.float32)
    vectors = np.vstack([VECTORS, unit(likeness * FOG + np.sqrt(1 - likeness**2) * STRANGERS[:photos])])
    assert find_crowds(vectors, np.full(len(vectors), -1), None) is None


@pytest.mark.parametrize("dimension", [8, 32, 64, 128, 512])
def test_ordinary_faces_form_no_crowd(dimension):
    faces = Faces(dimension)
    for vectors in (faces.block(0, 3000)[1], faces.strangers(3000)):
        assert find_crowds(vectors, np.full(3000, -1), None) is None


def test_a_gallery_of_format_1_is_protected_before_anything_writes_to_it(gallery):
    with_poor_faces(gallery)
    last = max(Path(gallery).glob("log/0*.json"))
    commit = json.loads(last.read_text())
    commit["change"]["calibration"] = {"basis": "labels", "centre": 0, "location": 0, "scale": 0.02, "faces": 2300}
    last.write_text(json.dumps(commit))
    np.save("poor.npy", fogged(STRANGERS[1000:1200]))
    results = result("search", "--vectors", "poor.npy")["results"]
    assert np.mean([each["faces"][0]["hits"][0]["match"] for each in results]) <= 0.01


def test_damaged_penalties_are_an_error_that_a_full_reindex_repairs(gallery):
    objects = with_poor_faces(gallery)
    (path,) = Path(gallery).rglob("*.readability")
    path.write_bytes(b"damaged")
    matching._read.cache_clear()
    np.save("probe.npy", VECTORS[:1])
    assert "reindex --full" in refusal("search", "--vectors", "probe.npy")
    result("reindex", "--full")
    assert Matcher.of(view_of(objects)).readability.gallery


def grainy(image):
    noise = np.random.default_rng(image.size[0]).normal(0, 7, (*image.size[::-1], 3))
    return Image.fromarray(np.clip(0.15 * np.asarray(image) + noise, 0, 255).astype(np.uint8))


SPOILINGS = {
    "blurred": lambda image: image.filter(ImageFilter.GaussianBlur(6)),
    "shaken": lambda image: image.filter(ImageFilter.BoxBlur((13, 0))),
    "dark": grainy,
    "compressed": lambda image: Image.open(io.BytesIO(encoded(image, quality=3))),
    "covered": lambda image: (copy := image.copy()).paste((0, 0, 0), (0, 0, 125, 250)) or copy,
    "negative": ImageOps.invert,
    "upside down": lambda image: image.rotate(180),
}


@pytest.fixture(scope="module")
def spoiled_gallery(test_data, tmp_path_factory, no_ray):
    """20 people for each kind of damage, enrolled with no quality filter; and the photos of 40 strangers."""
    root, pack = tmp_path_factory.mktemp("spoiled"), test_data / "models/mobilefacenet"
    people = (sorted(folder.iterdir())[0] for folder in sorted((test_data / "data/lfw").iterdir())[2000:])
    for kind, spoil in {**SPOILINGS, "clean": lambda image: image}.items():
        for number in range(20):
            save(spoil(Image.open(next(people))), root / f"photos/{kind} {number}/1.jpg")
    result("ingest", root / "photos", "--gallery", root / "gallery", "--model", pack, "--quality", "off")
    return root / "gallery", [next(people) for _ in range(40)]


@pytest.mark.parametrize("kind", SPOILINGS)
def test_spoiled_strangers_do_not_match_faces_that_are_spoiled_alike(spoiled_gallery, tmp_path, kind):
    gallery, strangers = spoiled_gallery
    probes = [save(SPOILINGS[kind](Image.open(photo)), tmp_path / photo.name) for photo in strangers]
    found = [each["faces"] for each in result("search", *probes, "--gallery", gallery)["results"] if each["faces"]]
    assert len(found) >= 15
    assert sum(faces[0]["hits"][0]["match"] for faces in found) <= 1


def test_blurred_faces_are_not_enrolled_compared_or_erased_as_one_person(test_data, no_ray, tmp_path):
    pack, people = test_data / "models/mobilefacenet", sorted((test_data / "data/lfw").glob("B*/*0001.jpg"))[:12]
    blurred = [Image.open(photo).filter(ImageFilter.GaussianBlur(5)) for photo in people]
    a, b, *_ = (save(image, tmp_path / f"photos/{number}.jpg") for number, image in enumerate(blurred))
    comparison = result("compare", a, b, "--model", pack)
    assert (comparison["score"] > 0.4, comparison["match"], comparison["unreadable"]) == (True, False, True)

    for number, photo in enumerate(people[:6]):  # sharp in one direction, so only the embedder can tell
        save(SPOILINGS["shaken"](Image.open(photo)), tmp_path / f"photos/shaken {number}.jpg")
    assert result("ingest", tmp_path / "photos", "--model", pack)["rejections"]["unreadable"] >= 1
    assert {face["embedding"] for face in exported() if face["rejected"]} == {None}
    a.rename("probe.jpg")
    result("ingest", tmp_path / "photos", "--quality", "off")
    assert "too poor to match anyone" in run("search", "probe.jpg").out
    listed = run("erase", "--like", b)
    assert "too poor" in listed.errors
    assert [hit["photo"] for hit in result("erase", "--like", b)["likely_appearances"]] == [str(b)]


def test_a_turned_photo_of_an_enrolled_person_is_recognised(no_ray, tmp_path):
    result("ingest", folder_of_people(tmp_path / "photos"), "--model", "dlib", "--labels", "folders")
    probes = [save(portrait(2, 3).rotate(angle, expand=True), tmp_path / f"{angle}.jpg") for angle in (90, 180, 270)]
    first_hits = [each["faces"][0]["hits"][0] for each in result("search", *probes)["results"]]
    assert [(hit["identity"], hit["match"]) for hit in first_hits] == [("p2", True)] * 3
