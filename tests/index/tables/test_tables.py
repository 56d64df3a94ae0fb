import tempfile
from pathlib import Path
from unittest import mock

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from index.gallery import importing
from index.gallery.status import gallery_status
from index.objects.blobs import scratch_for
from index.objects.folder import Folder
from index.objects.opening import open_gallery
from index.tables import compaction, mapped, parquet
from index.tables.draft import Draft
from index.tables.job import Job
from index.tables.keys import distinct, keys_of, places_of
from index.tables.parquet import read_file
from index.tables.view import View
from schemas.errors import GalleryError
from schemas.settings import Settings
from tests.galleries import add, create, live, random_vectors, remove, rows_of, view_of


def test_faces_are_found_by_photo_and_by_identity(place):
    objects = create(place)
    vectors = random_vectors(6)
    add(objects, vectors, identities="aabbcc")
    remove(objects, ["/photos/2.jpg"])
    view = view_of(objects)
    assert view.lookup("faces", keys_of(["/photos/4.jpg", "/photos/2.jpg"]))["embedding"].to_pylist() == [
        vectors[4].tolist()
    ]
    assert view.of_identities(["b", "nobody"])["photo"].to_pylist() == ["/photos/3.jpg"]


def test_a_look_up_reads_one_row_group(gallery, monkeypatch):
    objects = create(gallery)
    add(objects, random_vectors(20_000))
    read = []
    real = pq.ParquetFile.read_row_groups
    monkeypatch.setattr(pq.ParquetFile, "read_row_groups", lambda *a, **k: read.extend(a[1]) or real(*a, **k))
    assert len(view_of(objects).lookup("faces", keys_of(["/photos/77.jpg"]))) == 1
    assert len(read) == 1


def test_a_face_is_found_in_a_few_files_however_many_there_are(gallery, monkeypatch):
    def faces_and_files(photo):
        opened.clear()
        record = Draft(view_of(objects)).record(photo)
        return len(record.faces), len({name for name in opened if name.endswith(".faces.parquet")})

    def touch(view):
        draft = Draft(view)
        draft.record("/photos/5.jpg").row["version"] = "later"
        return draft.edit(), None

    objects, opened, real = create(gallery), [], Folder.open
    for part in range(30):
        add(objects, random_vectors(200, seed=part), first=200 * part)
    with Job(objects) as job:
        job.apply(touch)
    for seed in (100, 101):
        add(objects, random_vectors(1, seed=seed), first=31)
        add(objects, random_vectors(1, seed=seed), first=100 * seed)
    monkeypatch.setattr(Folder, "open", lambda folder, name, size: opened.append(name) or real(folder, name, size))
    for faces, files in map(faces_and_files, ["/photos/2000.jpg", "/photos/5.jpg"]):
        assert (faces, files <= 3) == (1, True)
    assert faces_and_files("/photos/31.jpg")[0] == 3


def test_importing_again_changes_only_the_names_that_it_gives_anew(gallery):
    objects, vectors = create(gallery), random_vectors(5)
    with Job(objects) as job:
        for names, relabelled in ([None, "a", "b", "c", None], 0), (["new", None, "b", "other", None], 2):
            rows = rows_of(vectors).set_column(1, "identity", pa.array(names))
            assert importing.import_rows(job, rows)["relabelled"] == relabelled
    stored = view_of(objects).lookup("faces", keys_of(rows["photo"].to_pylist())).sort_by("photo")
    assert stored["identity"].to_pylist() == ["new", "a", "b", "other", None]


@given(st.lists(st.lists(st.integers(-2, 2) | st.integers(-(2**63), 2**63 - 1)), max_size=3))
def test_distinct_keys_come_in_order(parts):
    assert distinct(*(np.array(part, np.int64) for part in parts)).tolist() == sorted(set().union(*parts))


@given(st.sets(st.integers(0, 20)), st.lists(st.integers(0, 20)))
def test_the_places_of_keys_are_those_that_a_pass_finds(keys, stored):
    ordered = np.array(sorted(stored), np.int64)
    expected = [place for place, key in enumerate(ordered) if key in keys]
    assert places_of(np.array(sorted(keys), np.int64), ordered).tolist() == expected


def test_a_file_that_is_looked_in_again_and_again_is_copied_and_gives_the_same_rows(place, monkeypatch):
    def look_up(view):
        with mock.patch.object(mapped, "read_file", wraps=read_file) as reading:
            rows = view.lookup("photos", keys).sort_by("key")
        return rows, sum(call.args[1].table == "photos" for call in reading.call_args_list)

    monkeypatch.setattr(mapped, "_LEAST_ROWS", 1000)
    monkeypatch.setattr("index.tables.parquet._READ_BYTES", 1)  # so that a copy has several parts
    add(objects := create(place), random_vectors(9000))
    remove(objects, ["/photos/3.jpg"])
    keys, copies = keys_of(f"/photos/{row}.jpg" for row in range(0, 12_000, 3)), mapped.MappedFiles(objects, "job")
    expected, _ = look_up(view_of(objects))
    assert len(expected) == 2999
    with mock.patch("shutil.disk_usage", return_value=mock.Mock(free=0)):
        assert [look_up(view_of(objects).through(copies)) for _ in range(4)] == [(expected, 1)] * 4
    assert [look_up(view_of(objects).through(copies)) for _ in range(2)] == [(expected, 1), (expected, 0)]
    assert not any(scratch_for(objects, "job").iterdir())
    assert not any(file.sha256 in parquet._footers for file in copies._copies)

    with Job(objects) as job:
        compaction.merge(job, job.head.table("photos"))
    assert look_up(view_of(objects).through(copies)) == (expected, 1)
    assert not copies._copies


def test_a_stretch_reads_exactly_its_rows(gallery):
    objects = create(gallery)
    add(objects, random_vectors(3000))
    (file,) = view_of(objects).snapshot.table("faces")
    whole = pa.concat_tables(read_file(objects, file, ["photo"]))
    assert pa.concat_tables(read_file(objects, file, ["photo"], stretch=range(1030, 2049))) == whole[1030:2049]


def test_tables_are_plain_parquet(gallery):
    add(create(gallery), random_vectors(5), identities="aabbb")
    query = (
        f"SELECT identity, count(*), max(len(embedding)) FROM '{gallery}/data/*/*.faces.parquet' GROUP BY 1 ORDER BY 1"
    )
    assert duckdb.sql(query).fetchall() == [("a", 2, 8), ("b", 3, 8)]


def test_a_flipped_bit_is_an_error_and_not_a_wrong_vector(gallery):
    objects = create(gallery)
    vectors = random_vectors(1000)
    add(objects, vectors)
    (path,) = Path(gallery).rglob("*.faces.parquet")
    data = bytearray(path.read_bytes())
    data[data.index(vectors[5].tobytes())] ^= 1
    path.write_bytes(data)
    with pytest.raises(GalleryError, match="damaged"):
        live(objects, column="embedding")


def test_compaction_merges_files_and_keeps_a_removal_that_lands_meanwhile(place, monkeypatch):
    objects = create(place)
    for first in range(compaction.FAN_IN):
        add(objects, random_vectors(2, seed=first), first=2 * first)
    remove(objects, ["/photos/0.jpg"])
    monkeypatch.setattr(compaction, "_MERGE_BYTES", 20_000)
    with Job(objects) as job:
        remove(objects, ["/photos/1.jpg"])
        compaction.compact(job)
    assert live(objects) == live(objects, "photos") == sorted(f"/photos/{number}.jpg" for number in range(2, 32))
    assert 1 < len(view_of(objects).snapshot.table("faces")) < 8
    assert len(view_of(objects).lookup("faces", keys_of(["/photos/1.jpg", "/photos/9.jpg"]))) == 1


@given(
    st.lists(
        st.tuples(st.sampled_from(["add", "remove", "merge"]), st.integers(0, 3), st.sampled_from("ab")), max_size=10
    )
)
def test_any_sequence_of_edits_agrees_with_a_dictionary(steps):
    with tempfile.TemporaryDirectory() as folder:
        objects, model = create(folder), {}
        for action, number, name in steps:
            photo = f"/photos/{number}.jpg"
            if action == "add":
                add(objects, random_vectors(1, seed=number), first=number, identities=[name])
                model[photo] = name
            elif action == "remove" and model.pop(photo, None):
                remove(objects, [photo])
            elif action == "merge":
                with Job(objects) as job:
                    if files := job.head.table(["photos", "faces", "links", "dead"][number]):
                        assert compaction.merge(job, files)
        view = view_of(objects)
        status = gallery_status(view, 0.01)
        assert live(objects) == live(objects, "photos") == sorted(model)
        assert (status.photos, status.faces, status.identities) == (len(model), len(model), len(set(model.values())))
        assert sorted(view.of_identities(["a"])["photo"].to_pylist()) == sorted(p for p in model if model[p] == "a")
        assert np.all(np.diff(view.dead) > 0)


def test_identities_are_estimated_from_a_share_of_a_large_links_table(gallery, monkeypatch):
    add(create(gallery), random_vectors(20_000), identities=np.arange(20_000) // 2)
    monkeypatch.setattr("index.gallery.status._MOST_LINKS", 5000)
    status = gallery_status(View.latest(open_gallery(Settings.load(gallery=gallery))), 0.01)
    assert (status.identities_estimated, status.identities) == (True, pytest.approx(10_000, rel=0.06))
