"""Time, and the driver's memory, of the jobs that go through a whole gallery, at several sizes.

    python -m benchmarks.scale FOLDER --faces 3000000 30000000 [--dimension 128]

The faces are synthetic and unlabelled, four of each person. FOLDER needs about 3 kB a face at 128 dimensions, and is
emptied after each size. A query worker serves during the reindex, and its memory is watched as it changes over.
"""

import argparse
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.commands import own_memory, watched
from benchmarks.synthetic import BLOCK, Faces
from index.tables.parquet import list_column
from tests import servers


def write_vectors(folder, faces, generator):
    folder.mkdir(parents=True)
    for number in range(faces // BLOCK):
        photos = [f"/photos/{number}/{row}.jpg" for row in range(BLOCK)]
        rows = pa.table({"photo": photos, "embedding": list_column(generator.block(number)[1])})
        pq.write_table(rows, folder / f"{number:06d}.parquet", compression="none", use_dictionary=False)


def report(faces, gallery, *job):
    run = watched(*job, "--gallery", gallery, FACEDEX_GROUPING="off" if job[0] == "import" else "on")
    counts = {name: value for name, value in run.result.items() if type(value) is int and value}
    print(
        f"  {job[0]}: {run.seconds:,.0f} s, {1e6 * run.processor_seconds / faces:.1f} µs of a core a face, "
        f"driver {run.driver_peak / 1e6:,.0f} MB, largest process {run.peak / 1e6:,.0f} MB; {counts}",
        flush=True,
    )


def release_change(faces, gallery, probes):
    """The worker is searched all the while, and so must answer throughout."""

    def search():
        started = time.perf_counter()
        client.post("/v1/search/vectors", json={"vectors": probes.tolist()}).raise_for_status()
        return time.perf_counter() - started

    with servers.query_worker("--gallery", gallery) as (client, process):
        worker = psutil.Process(process.pid)
        for _ in range(20):
            search()
        before = peak = own_memory(worker)
        slowest, until = 0, None
        with ThreadPoolExecutor(1) as thread:
            build = thread.submit(report, faces, gallery, "reindex", "--full")
            while until is None or time.monotonic() < until:
                until = until or (time.monotonic() + 20 if build.done() else None)
                slowest = max(slowest, search())
                for _ in range(25):
                    peak = max(peak, own_memory(worker))
                    time.sleep(0.02)
        build.result()
        after = own_memory(worker)
    print(
        f"  release change: {before / 1e6:,.0f} MB before, {peak / 1e6:,.0f} at the peak ({peak / before:.2f}x), "
        f"{after / 1e6:,.0f} after; the slowest search took {slowest:.2f} s",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faces", type=int, nargs="+", default=[3_000_000, 30_000_000])
    parser.add_argument("--dimension", type=int, default=128)
    parser.add_argument("--keep", action="store_true", help="leave the galleries in FOLDER")
    given = parser.parse_args()
    generator = Faces(given.dimension)
    for faces in given.faces:
        folder = given.folder.absolute() / str(faces)
        write_vectors(folder / "in", faces, generator)
        print(f"{faces:,} faces", flush=True)
        jobs = [
            ("import", folder / "in"),
            ("group",),
            ("cleanup", "--grace", "0s"),
            ("check",),
            ("export", folder / "out"),
        ]
        for job in jobs:
            report(faces, folder / "gallery", *job)
            for copy in ("in", "out"):
                shutil.rmtree(folder / copy, ignore_errors=True)
        release_change(faces, folder / "gallery", generator.strangers(1))
        if not given.keep:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
