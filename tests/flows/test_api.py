"""`from facedex import Gallery`."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from facedex import FacedexError, Gallery
from tests import servers
from tests.command import result, start
from tests.galleries import add, create, random_vectors, vector_file
from tests.photos import folder_of_people, portrait, save

ROOT = Path(__file__).parents[2]


def python(code):
    with start(sys.executable, "-c", code) as process:
        return process.communicate()


def test_the_examples_in_the_manual_run(no_ray, tmp_path):
    for name, person in (("ana", 1), ("bo", 2)):
        for number in (1, 2):
            save(portrait(person, number), tmp_path / f"staff/{name}/{number}.jpg")
    save(portrait(1, 3), tmp_path / "visitor.jpg")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/python.md").read_text(), re.DOTALL)
    assert len(examples) == 4
    exec("\n".join(examples), {})


def test_methods_return_what_the_commands_print(gallery):
    add(create(gallery), vectors := random_vectors(5), identities="aabbc")
    opened = Gallery(gallery)
    assert opened.status().model_dump(mode="json") == result("status")
    assert opened.check().model_dump(mode="json") == result("check")
    assert opened.reindex(plan=10**6).model_dump(mode="json") == result("reindex", "--plan", 10**6)
    hits = opened.search(vectors=vectors[4].tolist(), identity="c").results[0].faces[0].hits
    assert [(hit.photo, hit.match) for hit in hits] == [("/photos/4.jpg", True)]


def test_a_search_sees_what_others_have_committed_since_the_last(gallery):
    add(create(gallery), vectors := random_vectors(3), identities="abc")
    opened = Gallery(gallery)

    def names(_=None):
        return sorted(hit.identity for hit in opened.search(vectors=vectors[:1]).results[0].faces[0].hits)

    assert names() == ["a", "b", "c"]
    result("erase", "--identity", "a")
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(names, range(8))) == [["b", "c"]] * 8


def test_two_galleries_keep_their_own_settings(moto, new_bucket, tmp_path):
    bucket, vectors, before = new_bucket(moto), random_vectors(9), dict(os.environ)
    galleries = {k: Gallery(f"{bucket}/{k}", k=k, cache=tmp_path / f"cache-{k}") for k in (2, 5)}
    for each in galleries.values():
        each.import_(vector_file(tmp_path / "vectors.parquet", vectors))
        each.reindex()
    for k, each in galleries.items():
        assert len(each.search(vectors=vectors[:1]).results[0].faces[0].hits) == k
        assert len(list((tmp_path / f"cache-{k}/shards").glob("*/*.lock"))) == 2
    assert os.environ == before


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: Gallery("x", fpri=0.1), "no setting 'fpri'"),
        (lambda: Gallery("x", fpir=2), "fpir"),
        (lambda: Gallery("nowhere").status(), "no gallery"),
        (lambda: Gallery().search(["a.jpg", "b.jpg"]), "separate arguments"),
        (lambda: Gallery().search(vectors=[[1, 2], [3]]), "one length"),
        (lambda: Gallery().search(vectors=[1, 2]), "2 values"),
        (lambda: Gallery().ingest("nowhere", quality="best"), "quality"),
    ],
)
def test_mistakes_are_facedex_errors(gallery, call, cause):
    create(gallery)
    with pytest.raises(FacedexError, match=cause):
        call()


def test_importing_loads_no_heavy_library_and_turns_telemetry_off(monkeypatch):
    monkeypatch.delenv("OPENVINO_TELEMETRY_OPTOUT")
    out, errors = python("import facedex, os, sys; print(os.environ['OPENVINO_TELEMETRY_OPTOUT'], *sys.modules)")
    switch, *loaded = out.split()
    assert (switch, errors) == ("1", "")
    assert not set(loaded) & {"numpy", "pyarrow", "prefect", "ray", "faiss", "PIL", "openvino", "pydantic"}


@pytest.mark.parametrize("own", ["schemas.py", "index/__init__.py"])
def test_a_module_of_the_callers_that_shadows_ours_is_named(tmp_path, own):
    (tmp_path / own).parent.mkdir(exist_ok=True)
    (tmp_path / own).touch()
    assert f"{tmp_path / own} shadows" in python("import facedex")[1]


def test_a_path_through_a_link_means_the_same_over_http(no_ray, tmp_path):
    photos = folder_of_people(tmp_path / "photos", 2, 1)
    (link := tmp_path / "link").symlink_to(photos)
    Gallery().ingest(link, model="dlib")
    with servers.query_worker() as (client, _):
        reply = client.post("/v1/search", params={"prefix": f"{link}/p2/"}, content=(photos / "p1/1.jpg").read_bytes())
        assert [hit["photo"] for hit in servers.hits_in(reply)] == [str(photos / "p2/1.jpg")]
        assert client.delete("/v1/photos", params={"uri": f"{link}/p1/1.jpg"}).json()["faces_erased"] == 1
