"""Export to, and import from, a folder of Parquet files. Parts and waves are tiny here."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from benchmarks.synthetic import Faces
from index.gallery import exporting, importing
from index.objects.opening import open_objects
from index.tables.job import Job
from schemas.errors import StorageError
from tests.command import exported, refusal, result
from tests.galleries import add, create, live, remove, rows_of, vector_file
from tests.people import group, people_of

VECTORS = Faces(128).block(0, 400)[1]


@pytest.fixture(autouse=True)
def _in_small_parts(monkeypatch):
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 30)
    monkeypatch.setattr(importing, "_PARTS_A_WAVE", 4)
    monkeypatch.setattr(importing, "_MANY_KEYS", 50)
    monkeypatch.setattr(exporting, "_MEMBERS_AT_ONCE", 150)
    monkeypatch.setattr(exporting, "_BYTES_A_PART", 30_000)


@pytest.fixture
def objects(gallery):
    """One face of each person has a name, which the others get from their person."""
    objects = create(gallery, 128)
    for first in range(0, 400, 100):
        add(objects, VECTORS[first : first + 100], first=first)
    add(objects, VECTORS[:40:4], identities=range(10), folder="/named")
    remove(objects, ["/photos/399.jpg"])
    group(objects)
    return objects


def rows_in(folder):
    return sorted(pq.read_table(folder).to_pylist(), key=lambda row: row["photo"])


def failing_after(count, real):
    calls = []

    def call(*arguments):
        if len(calls) == count:
            raise StorageError("The disk has failed.")
        calls.append(arguments)
        return real(*arguments)

    return call


def test_a_folder_has_the_rows_and_people_of_the_single_file(objects):
    assert result("export", "out")["rows"] == 409
    assert len(list(Path("out").iterdir())) > 3
    assert {path.stat().st_mode & 0o777 for path in Path("out").iterdir()} == {0o600}
    assert rows_in("out") == exported()
    people = {face: (row["person"], row["name"]) for face, row in people_of(objects).items()}
    assert {row["face_id"]: (row["person_id"], row["person_name"]) for row in rows_in("out")} == people
    assert sum(name is not None for _, name in people.values()) > 40
    assert result("export", "photos/", "--photos")["rows"] == len(rows_in("photos")) == 409
    assert result("export", "one", "--person", "3")["rows"] == len(rows_in("one")) == 5
    assert "not empty" in refusal("export", "out")


def test_an_export_goes_round_through_any_store(objects, place):
    result("export", place)
    assert result("import", place, "--gallery", "copy")["faces_accepted"] == 409
    assert live(open_objects("copy"), column="face_id") == live(objects, column="face_id")
    assert result("import", place, "--gallery", "copy")["faces_already_present"] == 409


@pytest.mark.parametrize("changed", [False, True])
def test_an_unfinished_export_is_not_imported_and_goes_on_unless_the_gallery_has_changed(objects, monkeypatch, changed):
    with monkeypatch.context() as patch:
        patch.setattr(exporting, "_put", failing_after(2, exporting._put))
        refusal("export", "out")
    assert "unfinished" in refusal("import", "out", "--gallery", "copy")
    first = Path("out/part-000000.parquet")
    before = first.stat().st_mtime_ns
    (left_by_a_kill := Path("out/.0123.draft")).touch()
    if changed:
        result("erase", "--face", pq.read_table(first)["face_id"][0].as_py(), "--yes")
    assert result("export", "out")["rows"] == 409 - changed
    assert (rows_in("out"), first.stat().st_mtime_ns != before) == (exported(), changed)
    assert not left_by_a_kill.exists()


@pytest.mark.parametrize("row_group_size", [7, 1000])
def test_photos_whose_faces_are_scattered_over_parts_and_files_are_stored_once(gallery, row_group_size):
    rows = rows_of(VECTORS).set_column(0, "photo", pa.array([f"/{row % 170}.jpg" for row in range(400)]))
    rows = rows.set_column(1, "identity", pa.array(map(str, range(400))).dictionary_encode())
    Path("in/more").mkdir(parents=True)
    pq.write_table(rows[:300], "in/a.parquet", row_group_size=row_group_size)
    pq.write_table(rows[250:], "in/more/b.PQ", row_group_size=row_group_size)
    pq.write_table(rows[:0], "in/empty.parquet")
    Path("in/_SUCCESS").touch()
    Path("in/._a.parquet").write_text("a file manager's")
    summary = result("import", "in")
    assert (summary["faces_accepted"], summary["faces_already_present"]) == (400, 50)
    objects = open_objects(gallery)
    assert sorted(live(objects, "photos", "faces")) == [2] * 110 + [3] * 60
    assert result("check")["ok"]


def test_a_bad_row_in_the_last_file_changes_nothing(gallery):
    Path("in").mkdir()
    vector_file(Path("in/a.parquet"), VECTORS)
    vector_file(Path("in/b.parquet"), np.vstack([VECTORS[:70], 0 * VECTORS[:1]]), first=400)
    assert "row 70 of" in (message := refusal("import", "in"))
    assert ("b.parquet" in message, Path(gallery).exists()) == (True, False)
    Path("none").mkdir()
    assert "no file named" in refusal("import", "none")


def test_an_import_that_failed_does_not_store_its_finished_waves_again(gallery, monkeypatch):
    pq.write_table(rows_of(VECTORS), "v.parquet", row_group_size=30)
    real = importing._stored_wave
    monkeypatch.setattr(importing, "_stored_wave", failing_after(2, real))
    refusal("import", "v.parquet")
    monkeypatch.setattr(importing, "_stored_wave", failing_after(2, real))
    summary = result("import", "v.parquet")
    assert (summary["faces_accepted"], summary["faces_already_present"]) == (160, 240)
    assert not list(open_objects(gallery).entries("receipts/"))


def test_a_part_that_another_job_overtakes_is_stored_again(gallery, monkeypatch):
    def overtaken(job, segments, real=Job.commit):
        monkeypatch.setattr(Job, "commit", real)
        add(job.objects, VECTORS[40:42], first=40)
        return real(job, segments)

    monkeypatch.setattr(Job, "commit", overtaken)
    summary = result("import", vector_file(Path("v.parquet"), VECTORS[:100]))
    assert (summary["faces_accepted"], summary["faces_already_present"]) == (98, 2)
    assert live(open_objects(gallery), "photos") == sorted(f"/photos/{row}.jpg" for row in range(100))
