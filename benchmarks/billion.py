"""What opening, events and dispatch cost on a gallery whose log describes a billion faces after 100,000 commits.

    python -m benchmarks.billion FOLDER PHOTOS --model PACK

PHOTOS has at least 200 JPEG files. The gallery is a small real one, with a made-up history on top: 512-d faces in
files of 64 MB, and the other tables in sorted runs as deep as they lie on average after a cleanup. Only the files that
are read exist. Most are hard links to one real file for each table, under digests of their own, so no cache knows them.
For dispatch, the actors are real but embed nothing, and the photos are empty files.
"""

import argparse
import itertools
import os
import pickle
import shutil
import statistics
import time
import uuid
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pyarrow as pa

from benchmarks.commands import measured
from benchmarks.synthetic import Faces
from flows.events import ingest_events
from flows.ingest import ingest
from index.gallery.importing import _edit
from index.log.commits import Log
from index.log.manifests import sealed
from index.objects.opening import open_objects
from index.sources.pending import Pending, PendingPhoto
from index.sources.source import Source
from index.tables.keys import BUCKET_SHIFT, KEY_SPACE, key_ranges
from index.tables.parquet import list_column, write_file
from index.tables.segments import file_name, write_segment
from index.tables.view import View
from schemas.log import Blob, Change, Commit, Grouped, Release, Shard, TableFile
from schemas.settings import Settings
from schemas.tables import SCHEMAS, table_of
from workers.cluster import runtime
from workers.ingest.batches import Assignment, BatchResult

FACES, COMMITS, TOMBSTONES, SHARDS = 10**9, 100_000, 2_000_000, 32
FILE_BYTES, FACES_A_FILE, ROWS_A_FILE = 60 << 20, 28_000, 600_000
RUNS = 0.6, 0.3, 0.06, 0.03, 0.006, 0.004  # the shares of a table in its sorted runs: two in each large size class
ROWS = {"photos": FACES, "links": 2 * FACES, "members": FACES, "rosters": FACES}
EVENT_PHOTOS, DISPATCHED = 10, 200_000
RANDOM = np.random.default_rng(0)


def real_file(objects, table, keys=range(KEY_SPACE), rows=ROWS_A_FILE, serials=None):
    texts = pa.array(np.char.add("/archive/", RANDOM.integers(1 << 60, size=rows).astype(str)))
    columns = {field.name: texts for field in SCHEMAS[table] if field.type == pa.string()}
    columns |= {
        field.name: np.zeros(rows, field.type.to_pandas_dtype())
        for field in SCHEMAS[table]
        if pa.types.is_integer(field.type)
    }
    columns |= {
        "key": RANDOM.integers(keys.start, keys.stop - 1, rows),
        "serial": np.arange(rows) if serials is None else serials,
    }
    return write_file(objects, file_name("history", f"{table}.parquet"), table, table_of(SCHEMAS[table], columns))


def made_up(table, **fields):
    name = file_name(uuid.uuid4().hex, f"{table}.parquet")
    return TableFile(**{"name": name, "size": FILE_BYTES, "sha256": 2 * uuid.uuid4().hex, "table": table, **fields})


def large_files(objects, first):
    """In the order in which a backfill would leave them."""
    for number in range(FACES // FACES_A_FILE):
        yield made_up(
            "faces",
            rows=FACES_A_FILE,
            buckets=(0, 65535),
            offsets=(0, 3 * FACES_A_FILE - 1),
            base=first + 3 * FACES_A_FILE * number,
        )
    for table, rows in ROWS.items():
        template = objects.local_path(real_file(objects, table).name)
        for share in RUNS:
            for keys in key_ranges(round(share * rows / ROWS_A_FILE)):
                buckets = keys.start >> BUCKET_SHIFT, keys.stop - 1 >> BUCKET_SHIFT
                file = made_up(table, rows=ROWS_A_FILE, buckets=buckets, offsets=(0, 3 * FACES - 1), base=first)
                is_counted = table == "links" and keys.start < KEY_SPACE // 600  # status counts identities there
                source = objects.local_path(real_file(objects, table, keys).name) if is_counted else template
                objects.local_path(file.name).parent.mkdir()
                os.link(source, objects.local_path(file.name))
                yield file
    yield real_file(
        objects, "dead", rows=TOMBSTONES, serials=first + RANDOM.choice(3 * FACES, TOMBSTONES, replace=False)
    )


def add_history(objects):
    def blob():
        return Blob(name=file_name(uuid.uuid4().hex, "index"), size=1 << 30, sha256=2 * uuid.uuid4().hex)

    def changes():
        for file in files:
            yield Change(added=(file,))
        for _ in range((COMMITS - snapshot.version) // 2):  # small files, which were merged away
            small = tuple(made_up(table, size=1000, rows=1, buckets=(0, 0), offsets=(0, 0)) for table in ROWS)
            yield Change(added=small)
            yield Change(removed=tuple(file.name for file in small), rewrites=True)
        covers = snapshot.next_serial + 3 * FACES
        shards = (
            Shard(faces=FACES // SHARDS, slot=slot, rows=blob(), vectors=blob(), codes=blob(), terms=blob())
            for slot in range(SHARDS)
        )
        yield Change(
            serials=3 * FACES,
            counts={"photos.ok": FACES, "faces.accepted": FACES},
            release=Release(covers=covers, shards=tuple(shards)),
            grouped=Grouped(covers=covers),
            calibration=snapshot.calibration.model_copy(update={"faces": FACES}),
        )

    snapshot = Log(objects).require()
    files = large_files(objects, snapshot.next_serial)
    for commits in itertools.batched((Commit.new("history", change) for change in changes()), 8, strict=False):
        for version, commit in enumerate(commits, snapshot.version + 1):
            objects.local_path(f"log/{version:012d}.json").write_text(commit.model_dump_json(exclude_none=True))
        snapshot = sealed(objects, snapshot.after(commits))
    objects.put("log/checkpoint.json", snapshot.model_dump_json().encode())


def event_seconds(galleries, source, photos, model):
    """For each gallery, the median time of a batch of new photos on warm actors, as the intake runs it."""
    times = {gallery: [] for gallery in galleries}
    for batch in itertools.batched(photos, EVENT_PHOTOS, strict=False):
        copies = [shutil.copy(photo, source) for photo in batch]
        for gallery in galleries:
            started = time.perf_counter()
            summary = ingest_events(str(source), Settings.load(gallery=str(gallery), model=model), copies, index=False)
            times[gallery].append(time.perf_counter() - started)
            assert summary.photos_processed == len(batch)
    return [statistics.median(each[2:]) for each in times.values()]


class NoEmbedding:
    """Writes a real segment with one face for each photo."""

    def __init__(self, *_):
        self._vectors = Faces(128).strangers(1024)

    def process(self, assignment, photos):
        names = [photo.photo for photo in photos]
        rows = pa.table(
            {
                "photo": names,
                "identity": pa.nulls(len(names), pa.string()),
                "embedding": list_column(self._vectors[: len(names)]),
            }
        )
        edit, _ = _edit(assignment.view, rows, np.empty(0, np.int64))
        return BatchResult(
            write_segment(assignment.view.objects, assignment.job, edit), Counter(processed=len(names)), names, []
        )


def dispatch(gallery, folder, model):
    """The driver's processor seconds for a photo. The one pass over the stored photos' table is left out."""
    for number in range(DISPATCHED):
        (path := folder / str(number // 1000) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(b"0" * (1 + number % 997))
    settings = Settings.load(gallery=str(gallery), model=model, grouping=False, max_tail=FACES)
    with (
        mock.patch("workers.ingest.actors._worker", NoEmbedding),
        mock.patch.object(Pending, "_known", return_value=[]),
    ):
        started = time.process_time()
        assert ingest(str(folder), settings).photos_processed == DISPATCHED
        return (time.process_time() - started) / DISPATCHED


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("photos", type=Path)
    parser.add_argument("--model", required=True)
    given = parser.parse_args()
    small, large, source = (given.folder.absolute() / name for name in ("small", "large", "source"))
    photos = sorted(given.photos.rglob("*.jpg"))[:200]
    source.mkdir(parents=True)
    for photo in photos[:100]:
        shutil.copy(photo, source)
    measured("ingest", source, "--gallery", small, "--model", given.model)
    add_history(objects := open_objects(str(shutil.copytree(small, large))))
    view = View.latest(objects)
    snapshot = view.snapshot
    print(f"{snapshot.version:,} commits, {len(snapshot.files):,} files, {len(snapshot.manifests)} manifests")

    for gallery in (small, large):
        print(f"status, {gallery.name}: {min(measured('status', '--gallery', gallery)[1] for _ in range(3)):.2f} s")
    batch = [
        PendingPhoto(
            f"{source}/{number:08d}.jpg",
            10**6,
            "1000000-1767225600000000000-1767225600000000000" + str(number),
            None,
            False,
            False,
            False,
        )
        for number in range(512)
    ]
    shared = Assignment(uuid.uuid4().hex, view, Source(str(source), str(large)))
    sizes = (len(pickle.dumps(each)) / 1e3 for each in (batch, shared))
    print("a batch of 512 photos: {:.0f} kB, and once for each actor {:.0f} kB".format(*sizes))
    with runtime.connected(), mock.patch.dict(os.environ, RAY_ADDRESS=runtime.address()):
        usual, seconds = event_seconds([small, large], source, photos[100:], given.model)
        print(f"{EVENT_PHOTOS} photos by event: {usual:.2f} s small, {seconds:.2f} s large, {seconds / usual:.2f}x")
        seconds = dispatch(large, given.folder.absolute() / "empty", given.model)
        print(f"the driver's processor time allows {1 / seconds:,.0f} photos/s")


if __name__ == "__main__":
    main()
