"""Seconds and peak memory of each command, and milliseconds of each route, view and method, on one gallery.

    python -m benchmarks.timings FOLDER PACK --photos DIR [--vectors N] [--commits N]

FOLDER must be new. The gallery gets the photos under DIR, labelled by folder; then N imported vectors; then N commits
of one vector each.
"""

import argparse
import json
import subprocess
from contextlib import chdir
from pathlib import Path
from urllib.parse import quote

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image, ImageOps

from benchmarks.commands import FACEDEX, measured
from benchmarks.index import store, timed
from benchmarks.serving import Client
from benchmarks.synthetic import BLOCK, Faces
from facedex import Gallery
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
        "verify": (f"/v1/verify?identity={hit['identity']}", data),
        "photo": (f"/v1/photo?uri={quote(hit['photo'])}", None, "GET"),
        "picture": (f"{face}/photo", None, "GET"),
        "identities": ("/v1/identities", None, "GET"),
        "people": ("/v1/people", None, "GET"),
        "person": (f"/v1/people/{hit['person_id']}", None, "GET"),
        "photos of a person": (f"/v1/photos?person={hit['person_id']}", None, "GET"),
        "photos": ("/v1/photos?limit=50", None, "GET"),
        "review": ("/v1/review", None, "GET"),
        "jobs": ("/v1/jobs", None, "GET"),
        "status": ("/v1/status", None, "GET"),
        "rejections": ("/v1/rejections/too_small", None, "GET"),
        "failures": ("/v1/failures/corrupt", None, "GET"),
        "events": ("/v1/events", '{"photos": ["/none.jpg"]}'),
    }
    ask = Client(port)
    rounds = {name: [timed(ask.ok, *request)[1] for _ in range(5)] for name, request in requests.items()}
    times = {name: np.median(each) for name, each in rounds.items()}
    times["search in one identity"] = timed(ask.ok, f"/v1/search?identity={hit['identity']}", data)[1]
    views(port, hit)
    times["erase"] = timed(Client(port).ok, face, None, "DELETE")[1]
    print("routes, ms:", in_ms(times), flush=True)
    print("first calls over 100 ms:", in_ms({name: each[0] for name, each in rounds.items() if each[0] > 0.1}))


def views(port, hit):
    """From opening a view of the console to the end of the last reply that it asked for, pictures included."""
    addresses = ["search", "people", f"person/{hit['person_id']}", "review", "enrol", "gallery"]
    last_reply = "Math.max(...performance.getEntriesByType('resource').map(entry => entry.responseEnd)) / 1000"
    times = {}
    with servers.chromium() as browser:
        for address in addresses:
            with browser.new_page() as page:
                page.goto(f"http://127.0.0.1:{port}/#/{address}", wait_until="networkidle", timeout=120_000)
                times[address.partition("/")[0]] = page.evaluate(last_reply)
    print("console, ms:", in_ms(times), flush=True)


def methods(photo, hit, vector):
    """In a process that has called each before."""
    gallery = Gallery()
    calls = {
        "search": lambda: gallery.search(photo),
        "search of a vector": lambda: gallery.search(vectors=vector[None]),
        "compare": lambda: gallery.compare(photo, photo),
        "status": gallery.status,
        "people": lambda: gallery.people(limit=50),
        "photos": lambda: gallery.photos(person=hit["person_id"]),
    }
    print("methods, ms:", in_ms({name: timed(call, rounds=3)[1] for name, call in calls.items()}), flush=True)


def in_ms(times):
    return {name: round(1000 * float(seconds)) for name, seconds in times.items()}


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
    person = hits[0]["person_id"]
    command("people", "people", "--limit", 50)
    command("photos --person", "photos", "--person", person)
    command("photos --like", "photos", "--like", photos[0])
    command("export --person", "export", "person.parquet", "--person", person)
    command("erase --person --dry-run", "erase", "--person", person, "--dry-run")
    command("group, nothing new", "group")
    methods(photos[0], hits[0], probes[0])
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
