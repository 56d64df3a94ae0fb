from types import SimpleNamespace

import pytest

from flows.migrate import _stretches
from schemas.log import Recipe, TableFile
from schemas.snapshot import Snapshot
from workers.progress import progress


def test_lines_of_progress_have_an_estimate_that_leaves_out_the_start(monkeypatch):
    clock, lines = SimpleNamespace(now=0, monotonic=lambda: clock.now), []
    monkeypatch.setattr("workers.progress.time", clock)
    monkeypatch.setattr(
        "workers.progress.logger", SimpleNamespace(info=lambda text, *parts: lines.append(text % parts))
    )
    with progress("photos", 4000) as advance:
        for clock.now in (600, 660, 720, 780):
            advance(1000)
    assert lines == [
        "1,000 of 4,000 photos",
        "2,000 of 4,000 photos, about 0:02:00 left",
        "3,000 of 4,000 photos, about 0:01:00 left",
    ]


@pytest.mark.parametrize(("files", "tasks"), [(1, 59), (200, 1600), (34_000, 34_000)])
def test_a_large_migration_writes_no_more_files_than_it_replaces(files, tasks):
    file = TableFile(name="", size=1, sha256="", table="faces", rows=30_000, buckets=(0, 1), offsets=(0, 29_999))
    stretches = _stretches(Snapshot(recipe=Recipe(dimension=512), files=(file,) * files), 0)
    assert (len(stretches), sum(len(each.positions) for each in stretches)) == (tasks, 30_000 * files)
