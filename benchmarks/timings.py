"""Seconds and peak memory of each command, and milliseconds of each route, on one gallery.

    python -m benchmarks.timings FOLDER PACK --photos DIR [--vectors N] [--commits N]

FOLDER must be new. The gallery gets the photos under DIR, labelled by folder; then N imported vectors; then N commits
of one vector each.
"""

import argparse
import json
import subprocess
from contextlib import chdir
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from benchmarks.commands import FACEDEX, measured
from benchmarks.index import store, timed
from benchmarks.serving import Client
from benchmarks.synthetic import BLOCK, Faces
from index.objects.opening import open_objects
from index.tables.job import Job
from index.tables.parquet import list_column
from tests import servers


def command(title, *arguments):
    result, seconds, peak = measured(*arguments)
    print(f"{title}: {seconds:.1f} s, {peak / 1e6:.0f} MB", flush=True)
    return result


def vector_file(faces, count):
    def block(number):
        people, vectors = faces.block(number)
        names = [f"/vectors/{number}/{row}" for row in range(BLOCK)]
        return pa.table({"photo": names, "identity": list(map(str, people)), "embedding": list_column(vectors)})

    with pq.ParquetWriter("vectors.parquet", block(0).schema, use_dictionary=False, compression="none") as writer:
        for number in range(count // BLOCK):
            writer.write_table(block(number))
    return "vectors.parquet"


def mirrored(photos):
    Path("more").mkdir()
    for number, path in enumerate(photos):
        ImageOps.mirror(Image.open(path)).save(f"more/{number}.jpg")
    return "more"


def routes(port, photo, hit, vector):
    face, data = f"/v1/faces/{hit['face_id']}", photo.read_bytes()
    parts = (
        f'--x\r\nContent-Disposition: form-data; name="{name}"; filename="f"\r\n\r\n'.encode() + data for name in "ab"
    )
    requests = {
        "search": ("/v1/search", data),
        "identify": ("/v1/identify", data),
        "search/vectors": ("/v1/search/vectors", json.dumps({"vectors": [vector.tolist()]})),
        "compare": (
            "/v1/compare",
            b"\r\n".join([*parts, b"--x--"]),
            "POST",
            {"Content-Type": "multipart/form-data; boundary=x"},
        ),
        "face": (face, None, "GET"),
        "crop": (f"{face}/crop", None, "GET"),
        "similar": (f"{face}/similar", None, "GET"),
        "identity": (f"/v1/identities/{hit['identity']}", None, "GET"),
        "status": ("/v1/status", None, "GET"),
        "rejections": ("/v1/rejections/too_small", None, "GET"),
        "failures": ("/v1/failures/corrupt", None, "GET"),
        "events": ("/v1/events", '{"photos": ["/none.jpg"]}'),
    }
    ask = Client(port)
    times = {name: np.median([timed(ask.ok, *request)[1] for _ in range(7)]) for name, request in requests.items()}
    times["search in one identity"] = timed(ask.ok, f"/v1/search?identity={hit['identity']}", data)[1]
    times["erase"] = timed(ask.ok, face, None, "DELETE")[1]
    print("routes, ms:", {name: round(1000 * float(seconds), 1) for name, seconds in times.items()}, flush=True)


def main(given):
    photos = sorted(path for path in given.photos.glob("*/*") if path.is_file())
    print(f"--help: {timed(subprocess.check_output, [*FACEDEX, '--help'], rounds=3)[1]:.2f} s")
    command(f"ingest of {len(photos):,}", "ingest", given.photos, "--labels", "folders", "--model", given.pack)
    with Job(open_objects("gallery")) as job:
        faces = Faces(job.head.recipe.dimension)
        if given.vectors:
            command(f"import of {given.vectors:,}", "import", vector_file(faces, given.vectors))
            Path("vectors.parquet").unlink()
        for row, vector in enumerate(faces.strangers(given.commits)):
            store(job, vector[None], np.array([10**9 + row]))
    command("ingest, nothing new", "ingest", given.photos, "--labels", "folders")
    command("ingest of 10 more", "ingest", mirrored(photos[-10:]))
    command("reindex", "reindex")
    print(command("status", "status")["commits"], "commits")
    hits = command("search", "search", photos[0])["results"][0]["faces"][0]["hits"]
    np.save("probes.npy", probes := faces.mated_probes(1000)[1])
    command("search of 1,000 vectors", "search", "--vectors", "probes.npy")
    command("compare", "compare", *photos[:2])
    command("export", "export", "faces.parquet")
    Path("faces.parquet").unlink()
    command("label", "label", "--identity", photos[-1].parent.name, "--as", "renamed")
    command("erase", "erase", "--identity", "renamed")
    with servers.query_worker() as (client, _):
        routes(client.base_url.port, photos[0], hits[0], probes[0])
    command("check", "check")
    summary = command("first cleanup", "cleanup", "--grace", "0s")
    print(f"{summary['faces_examined']:,} faces examined", flush=True)
    command("cleanup, nothing new", "cleanup")
    if given.learning:
        command("evaluate identify", "evaluate", "identify", given.photos)
        command("train", "train", given.photos, "--out", "pack", "--force")
        command("migrate", "migrate", "--model", "pack")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pack", type=lambda text: Path(text).resolve() if Path(text).exists() else text)
    parser.add_argument("--photos", type=lambda text: Path(text).resolve(), required=True)
    parser.add_argument("--vectors", type=int, default=0, help=f"a multiple of {BLOCK}")
    parser.add_argument("--commits", type=int, default=0)
    parser.add_argument("--learning", action="store_true", help="also evaluate, train and migrate; not with vectors")
    arguments = parser.parse_args()
    arguments.folder.mkdir(parents=True)
    with chdir(arguments.folder):
        main(arguments)
