import pytest

from flows.migrate import _stretches
from flows.runtime.progress import progress_line
from schemas.log import Recipe, Snapshot, TableFile


@pytest.mark.parametrize(
    ("done", "line"),
    [
        (0, "0 of 10,000 photos"),
        (100, "100 of 10,000 photos, about 1:39:00 left"),
        (7500, "7,500 of 10,000 photos, about 0:00:20 left"),
        (10_000, "10,000 of 10,000 photos"),
    ],
)
def test_a_line_of_progress_has_an_estimate(done, line):
    assert progress_line(done, 10_000, "photos", 60) == line


@pytest.mark.parametrize(("files", "tasks"), [(1, 59), (200, 1600), (34_000, 34_000)])
def test_a_large_migration_writes_no_more_files_than_it_replaces(files, tasks):
    file = TableFile(name="", size=1, sha256="", table="faces", rows=30_000, buckets=(0, 1), offsets=(0, 29_999))
    stretches = _stretches(Snapshot(recipe=Recipe(dimension=512), files=(file,) * files), 0)
    assert (len(stretches), sum(len(each.positions) for each in stretches)) == (tasks, 30_000 * files)
