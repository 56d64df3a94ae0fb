import json
import sys
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from index.build.release import build_release
from index.log.commits import Log
from index.objects.opening import open_gallery, open_objects
from index.tables.view import View
from schemas.errors import StorageError
from schemas.log import Model, Recipe
from schemas.settings import Settings
from tests.command import refusal, result, result_of_process, run
from tests.galleries import random_vectors, rows_of, vector_file
from tests.servers import wait_until

VECTORS = random_vectors(20, 16)


@pytest.fixture
def imported():
    return result("import", vector_file(Path("v.parquet"), 3 * VECTORS, identities=np.arange(20) // 2))


def test_imported_vectors_are_searchable_at_once(imported):
    np.save("q.npy", VECTORS[[4, 7]].astype(np.float64) * 5)
    results = result("search", "--vectors", "q.npy", "--k", 2)["results"]
    tops = [each["faces"][0]["hits"][0] for each in results]
    assert imported["faces_accepted"] == 20
    assert [(hit["photo"], hit["identity"], hit["score"]) for hit in tops] == [
        ("/photos/4.jpg", "2", pytest.approx(1)),
        ("/photos/7.jpg", "3", pytest.approx(1)),
    ]
    assert "vectors only" in refusal("search", "v.parquet")


def test_importing_again_or_importing_an_export_adds_nothing(imported):
    result("export", "out.parquet")
    assert [result("import", name)["faces_accepted"] for name in ("v.parquet", "out.parquet")] == [0, 0]
    assert result("import", "out.parquet", "--gallery", "other")["faces_accepted"] == 20
    result("export", "other.parquet", "--gallery", "other")
    copied, original = (pq.read_table(name).drop_columns("person_id") for name in ("other.parquet", "out.parquet"))
    assert copied == original


def test_a_photo_can_have_several_vectors_across_imports(imported):
    pq.write_table(
        pa.table({"photo": ["/photos/0.jpg", "new", "new"], "embedding": VECTORS[5:8].tolist()}), "more.parquet"
    )
    assert result("import", "more.parquet")["faces_accepted"] == 3
    result("export", "--photos", "p.parquet")
    counts = {row["photo"]: row["faces"] for row in pq.read_table("p.parquet").to_pylist()}
    assert (len(counts), counts["/photos/0.jpg"], counts["new"], result("status")["faces"]) == (21, 2, 2, 23)


@pytest.mark.parametrize("kind", [pa.list_(pa.float64()), pa.large_list(pa.float16()), pa.list_(pa.float32(), 16)])
def test_other_tools_column_types_are_taken(kind):
    columns = {"Photo": range(20), "identity": pa.array(["a"] * 20).dictionary_encode(), "extra": range(20)}
    pq.write_table(pa.table({**columns, "embedding": rows_of(VECTORS)["embedding"].cast(kind)}), "v.parquet")
    assert result("import", "v.parquet")["faces_accepted"] == 20


@pytest.mark.parametrize(
    ("last", "cause"),
    [
        ([np.nan] * 16, "NaN"),
        ([None] * 16, "NaN"),
        ([0.0] * 16, "zero length"),
        ([1.0] * 15, "dimension 16"),
        (None, "0 values"),
    ],
)
def test_one_bad_vector_changes_nothing(imported, monkeypatch, last, cause):
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 2)
    pq.write_table(pa.table({"photo": list("abcde"), "embedding": [*VECTORS[:4].tolist(), last]}), "bad.parquet")
    before = result("status")
    for flags in ((), ("--gallery", "new")):
        message = refusal("import", "bad.parquet", *flags)
        assert cause in message
        assert "row 4" in message
    assert result("status") == before
    assert not Path("new").exists()


def test_files_that_are_not_vectors_are_explained(imported):
    Path("text").write_text("photo,embedding\n")
    pq.write_table(pa.table({"photo": ["a"], "vector": [[1.0, 2.0]]}), "named.parquet")
    np.save("wide.npy", np.ones((1, 17)))
    assert "Parquet" in refusal("import", "text")
    assert "no `embedding` column" in refusal("import", "named.parquet")
    assert "dimension 16" in refusal("import", vector_file(Path("wide.parquet"), random_vectors(2, 17)))
    assert "dlib makes 128" in refusal("import", "wide.parquet", "--model", "dlib", "--gallery", "new")
    assert ".npy" in refusal("search", "--vectors", "text")
    assert "17 values" in refusal("search", "--vectors", "wide.npy")


def test_a_long_tail_is_indexed_unasked_while_the_writer_goes_on(monkeypatch):
    def slowly(job, run, **options):
        first_seen.append(job.head.faces)
        wait_until(lambda: View.latest(open_gallery(Settings.load(gallery=job.objects.uri))).snapshot.faces == 150, 20)
        return build_release(job, run)

    first_seen = []
    monkeypatch.setenv("FACEDEX_MAX_TAIL", "50")
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 30)
    monkeypatch.setattr("index.gallery.importing._PARTS_A_WAVE", 1)
    monkeypatch.setattr("index.build.release.build_release", slowly)
    pq.write_table(rows_of(random_vectors(150)), "v.parquet", row_group_size=30)
    result("import", "v.parquet")
    status = result("status")
    assert (status["faces"], status["shards"], status["unindexed_faces"]) == (150, 1, 150 - first_seen[-1])
    assert status["unindexed_faces"] <= 50


def test_a_writer_waits_for_the_index_before_the_tail_outgrows_its_bound(monkeypatch):
    def slowly(job, run, **options):
        time.sleep(0.3)
        tails.append(Log(job.objects).require().tail)
        return build_release(job, run)

    tails = []
    monkeypatch.setenv("FACEDEX_MAX_TAIL", "20")
    monkeypatch.setattr("flows.runtime.housekeeping._TAIL_VALUES", 1)
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 10)
    monkeypatch.setattr("index.gallery.importing._PARTS_A_WAVE", 1)
    monkeypatch.setattr("index.build.release.build_release", slowly)
    pq.write_table(rows_of(random_vectors(150)), "v.parquet", row_group_size=10)
    result("import", "v.parquet")
    assert 20 < max(tails) <= 2 * 20 + 10


def test_a_failure_of_that_indexing_fails_the_writer(monkeypatch):
    def failing_once(job, run, **options):
        monkeypatch.setattr("index.build.release.build_release", build_release)
        raise StorageError("No space left on device.")

    monkeypatch.setenv("FACEDEX_MAX_TAIL", "10")
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 15)
    monkeypatch.setattr("index.gallery.importing._PARTS_A_WAVE", 1)
    monkeypatch.setattr("index.build.release.build_release", failing_once)
    pq.write_table(rows_of(VECTORS), "v.parquet", row_group_size=15)
    assert "No space" in refusal("import", "v.parquet")


def test_an_export_is_private_and_is_refused_by_a_gallery_of_another_model(gallery):
    other = Model(name="other", location="other", layout="arcface", fingerprint="0" * 32)
    Log(open_objects(gallery)).create(Recipe(model=other, dimension=128))
    result("import", vector_file(Path("v.parquet"), random_vectors(3, 128)))
    result("export", "out.parquet")
    assert Path("out.parquet").stat().st_mode & 0o077 == 0
    assert result("import", "out.parquet")["faces_already_present"] == 3

    assert "made with the model other" in refusal("import", "out.parquet", "--gallery", "new", "--model", "dlib")
    assert not Path("new").exists()
    result("import", "v.parquet", "--gallery", "new", "--model", "dlib")
    assert "made with the model other" in refusal("import", "out.parquet", "--gallery", "new")


def test_a_prefix_may_be_typed_as_any_path_to_the_photos(tmp_path, monkeypatch):
    def found(prefix):
        hits = result("search", "--vectors", "q.npy", "--prefix", prefix)["results"][0]["faces"][0]["hits"]
        return sorted(int(Path(hit["photo"]).stem) for hit in hits)

    for row, folder in enumerate([tmp_path / "ana", tmp_path / "anabel", "kept/as/given"]):
        result("import", vector_file(Path("v.parquet"), VECTORS[row, None], first=row, folder=folder))
    np.save("q.npy", VECTORS[0])
    Path("ana").mkdir()
    Path("link").symlink_to("ana")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert found("ana/") == found("./ana/") == found("~/ana/") == found("link/") == found(f"{tmp_path}/ana/") == [0]
    assert (found("ana"), found("kept/")) == ([0, 1], [2])


def test_the_flow_module_is_the_command(imported):
    summary = result_of_process(sys.executable, "-m", "flows.reindex")
    assert [summary[name] for name in ("faces", "shards", "recall")] == [20, 1, 1]
    assert result("status")["unindexed_faces"] == 0


def test_a_plan_needs_no_gallery(gallery):
    assert result("reindex", "--plan", 10**9)["lists"] == 20_345
    assert not Path(gallery).exists()


def test_flags_beat_variables_which_beat_defaults(imported, monkeypatch):
    def hits(*flags):
        return len(result("search", "--vectors", "q.npy", *flags)["results"][0]["faces"][0]["hits"])

    np.save("q.npy", VECTORS[0])
    assert hits() == 10
    monkeypatch.setenv("FACEDEX_K", "3")
    assert (hits(), hits("--k", 5)) == (3, 5)
    monkeypatch.setenv("FACEDEX_FPIR", "often")
    assert "FACEDEX_FPIR" in refusal("status", status=2)


def test_wrong_usage_and_absent_galleries(gallery):
    assert "--k" in refusal("search", "a.jpg", "--k", 0, status=2)
    assert "either" in refusal("search", status=2)
    assert run("ingest").status == 2
    assert run("--version")[:2] == (0, f"facedex {version('facedex')}\n")
    for command in (["status"], ["reindex"], ["search", "a.jpg"], ["export", "x.parquet"]):
        assert "no gallery" in refusal(*command)
    assert not Path(gallery).exists()


def test_a_name_stays_text_in_a_terminal():
    name = "[red]Ana\x1b[2J"
    result("import", vector_file(Path("v.parquet"), VECTORS[:1], identities=[name]))
    np.save("q.npy", VECTORS[0])
    assert r"[red]Ana\x1b[2J" in run("search", "--vectors", "q.npy").out
    assert json.dumps(name) in run("search", "--vectors", "q.npy", "--json").out
