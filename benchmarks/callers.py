"""The query worker under enrolments and awkward callers.

    python -m benchmarks.callers {enrol,bystander,memory,soak} FOLDER LFW PACK [--seconds 600]

FOLDER keeps a gallery of 1,000 of LFW's photos and 100,000 synthetic faces between runs. A linked copy is served.
`memory` runs the worker with each of its processes capped at `--cap` GiB of data.
"""

import argparse
import io
import itertools
import json
import os
import resource
import shutil
import socket
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager, suppress
from pathlib import Path

import numpy as np
import psutil
from PIL import Image

from benchmarks.commands import facedex, own_memory
from benchmarks.index import store, timed
from benchmarks.serving import VECTORS, Client
from benchmarks.synthetic import BLOCK, Faces
from index.objects.opening import open_objects
from index.tables.job import Job
from tests import servers
from tests.photos import encoded

INGESTED = 1000


def npy(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def prepare(folder, photos, pack):
    if not (gallery := folder / "gallery").exists():
        for path in photos[:INGESTED]:
            (folder / "source" / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / "source" / path.parent.name)
        facedex("ingest", folder / "source", "--gallery", gallery, "--labels", "folders", "--model", pack)
        with Job(open_objects(str(gallery))) as job:
            for block in range(2):
                store(job, Faces(job.head.recipe.dimension).block(block)[1], np.arange(BLOCK) + block * BLOCK)
        facedex("group", "--gallery", gallery)
    return gallery


def heavy_requests(photos, vectors):
    """Legal requests that take seconds."""
    crowd = Image.new("RGB", (4000, 3000))
    for at, path in enumerate(photos[:1200]):
        crowd.paste(Image.open(path).crop((50, 50, 200, 200)).resize((100, 100)), (at % 40 * 100, at // 40 * 100))
    huge = Image.new("RGB", (16_000, 16_000), "grey")
    huge.paste(Image.open(photos[0]).resize((2000, 2000)))
    return {
        "2,000 vectors with per_identity": (f"{VECTORS}?per_identity=true", npy(vectors[:2000])),
        "10,000 vectors as JSON": (VECTORS, json.dumps({"vectors": vectors[:10_000].tolist()}).encode()),
        "a photo of 1,200 faces": ("/v1/search", encoded(crowd)),
        "a PNG of 256 megapixels": ("/v1/search", encoded(huge, "PNG", compress_level=1)),
    }


@contextmanager
def repeating(*works):
    """Call each function over and over, in a thread of its own."""

    def repeat(work):
        while not stopping.is_set():
            work()

    stopping = threading.Event()
    with ThreadPoolExecutor(len(works)) as threads:
        running = [threads.submit(repeat, work) for work in works]
        try:
            yield
        finally:
            stopping.set()
        for each in running:
            each.result()


def memory_of(process):
    """Of the worker and of its process for heavy work, in MB."""
    parent, total = psutil.Process(process.pid), 0
    for child in parent.children():
        with suppress(psutil.Error):
            total += own_memory(child)
    return round(own_memory(parent) / 1e6), round(total / 1e6)


def enrol(port, photos):
    others = list({path.parent.name: path for path in photos[2 * INGESTED :]}.values())

    def route(path, kind):
        return "/v1/search" if kind == "search" else f"/v1/enrol?identity={path.parent.name}"

    def send(paths, kind):
        ask = Client(port)
        return [timed(ask, route(path, kind), path.read_bytes()) for path in paths]

    alone = {"search": [], "enrol": []}
    for at, kind in itertools.product(range(0, 300, 50), alone):  # in turns, since the machine's speed drifts
        alone[kind] += [seconds for (status, _), seconds in send(others[at : at + 50], kind) if status < 300]
    search, enrolment = (np.median(each) * 1e3 for each in alone.values())
    print(f"median: search {search:.1f} ms, enrolment {enrolment:.1f} ms, {enrolment / search:.1f}x")
    rates = {}
    for kind in alone:
        with ThreadPoolExecutor(32) as threads:
            shares = [others[300 + caller : 1260 : 32] for caller in range(32)]
            replies, seconds = timed(list, threads.map(send, shares, [kind] * 32))
        rates[kind] = sum(map(len, shares)) / seconds
        print(f"32 callers, {kind}: {rates[kind]:.0f}/s, {Counter(each[0][0] for part in replies for each in part)}")
    print(f"enrolment at {rates['enrol'] / rates['search']:.0%} of the search rate")


def bystander(port, photos, vectors, seconds=12):
    def p99():
        """Of a photo and of a vector, in ms."""
        ask, end, times = Client(port), time.monotonic() + seconds, []
        while time.monotonic() < end:
            photo, vector = photos[len(times)].read_bytes(), npy(vectors[len(times)])
            times.append([timed(ask.ok, "/v1/search", photo)[1], timed(ask.ok, VECTORS, vector)[1]])
        return np.percentile(times, 99, axis=0) * 1e3

    heavy, idle = heavy_requests(photos, vectors), p99()
    print(f"idle p99 of a photo and of a vector: {idle.round(1)} ms")
    for name, request in heavy.items():
        took = []
        with repeating(lambda request=request, took=took: took.append(timed(Client(port).ok, *request)[1])):
            beside = p99()
        print(
            f"beside {name}, {np.median(took):.1f} s each: {beside.round(1)} ms, {(beside / idle).round(1)}x",
            flush=True,
        )


def memory(port, process, photos, vectors, cap):
    heavy = heavy_requests(photos, vectors) | {"a million hits": (f"{VECTORS}?k=100", npy(vectors[:10_000]))}
    Client(port).ok(*heavy["a photo of 1,200 faces"])
    for each in (worker := psutil.Process(process.pid), *worker.children()):
        each.rlimit(resource.RLIMIT_DATA, (int(cap * 2**30),) * 2)
    print(f"at rest: {memory_of(process)} MB")
    for name, request in heavy.items():
        seen = []
        with (
            repeating(lambda seen=seen: seen.append(sum(memory_of(process))) or time.sleep(0.02)),
            ThreadPoolExecutor(8) as threads,
        ):
            statuses = Counter(threads.map(lambda each: Client(port)(*each)[0], [request] * 8))
        print(f"8 times {name}: {dict(statuses)}, at most {max(seen)} MB in both processes", flush=True)


def soak(port, process, gallery, photos, vectors, seconds):
    def best(route, body):
        status, reply = Client(port)(route, body)
        tally[status] += 1
        return json.loads(reply)["results"][0]["faces"][0]["hits"][0] if status == 200 else None

    def search_photo():
        path = next(stored)
        hit = best("/v1/identify", path.read_bytes())
        tally["wrong"] += bool(hit) and hit["score"] < 0.99

    def search_vector():
        row = next(rows)
        hit = best(VECTORS, npy(vectors[row]))
        tally["wrong"] += bool(hit) and hit["photo"] != str(row)

    def come_and_go():
        path, number = next(visitors), next(visits)
        data = encoded(Image.open(path), comment=str(number).encode())
        status, reply = Client(port)(f"/v1/enrol?identity=visitor{number}&force=true", data)
        tally[status] += 1
        if status == 201:
            face, hit = json.loads(reply)["face_id"], best("/v1/search", data)
            tally["wrong"] += bool(hit) and hit["face_id"] != face
            Client(port).ok(f"/v1/identities/visitor{number}", None, "DELETE")
            hit = best("/v1/search", data)
            tally["wrong"] += bool(hit) and hit["face_id"] == face
            tally["erased"] += 1

    def misbehave():
        def opened(route, body, length):
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            with suppress(ConnectionError):
                connection.sendall(
                    f"POST {route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length}\r\n\r\n".encode() + body
                )
            return connection

        long = npy(vectors[:500])
        with ExitStack() as stack:
            for _ in range(256):
                opened("/v1/search", bytes(100), 1000)
            opened("/v1/search", bytes(32 << 20), 128 << 20)
            opened(f"{VECTORS}?k=100", long, len(long))  # and never read
            opened(f"{VECTORS}?k=1000", long, len(long)).close()
            for request in heavy.values():
                tally[Client(port)(*request)[0]] += 1

    tally, heavy, memories = Counter(), heavy_requests(photos, vectors), []
    known = json.loads(Client(port).ok("/v1/identities?limit=200", None, "GET"))["identities"]
    faces = [
        json.loads(Client(port).ok(f"/v1/identities/{each['identity']}", None, "GET"))["faces"][0] for each in known
    ]
    stored = itertools.cycle(Path(face["photo"]) for face in faces if not face["rejected"])
    rows, visitors, visits = (
        itertools.cycle(range(len(vectors))),
        itertools.cycle(photos[2 * INGESTED :]),
        itertools.count(),
    )
    steps = {3: ("reindex", "--full"), 6: ("cleanup", "--grace", "0s")}
    started = time.monotonic()
    with ThreadPoolExecutor(1) as upkeep, repeating(search_photo, search_vector, come_and_go, misbehave):
        jobs = []
        for tenth in range(1, 11):
            seen = []
            while time.monotonic() < started + seconds * tenth / 10:
                seen.append(memory_of(process)[0])
                time.sleep(0.5)
            memories.append(round(np.median(seen)))
            if tenth in steps:
                jobs.append(upkeep.submit(facedex, *steps[tenth], "--gallery", gallery))
        in_time = sum(job.done() and bool(job.result()) for job in jobs)
    print(f"{dict(tally)}; {in_time} of {len(jobs)} jobs landed; the worker's median MB in each tenth: {memories}")
    print(f"check: {facedex('check', '--gallery', gallery)['ok']}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["enrol", "bystander", "memory", "soak"])
    for name in ("folder", "photos", "pack"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    parser.add_argument("--seconds", type=int, default=600)
    parser.add_argument("--cap", type=float, default=3.5)
    given = parser.parse_args()
    photos = sorted(given.photos.rglob("*.jpg"))
    original = prepare(given.folder, photos, given.pack)
    with tempfile.TemporaryDirectory(dir=given.folder) as folder, chdir(folder):
        gallery = str(shutil.copytree(original, Path(folder, "gallery"), copy_function=os.link))
        with servers.query_worker("--gallery", gallery) as (client, process):
            port, vectors = client.base_url.port, Faces(client.get("/v1/status").json()["dimension"]).block(0)[1]
            match given.what:
                case "enrol":
                    enrol(port, photos)
                case "bystander":
                    bystander(port, photos, vectors)
                case "memory":
                    memory(port, process, photos, vectors, given.cap)
                case "soak":
                    soak(port, process, gallery, photos, vectors, given.seconds)
        print(*(line for line in Path("worker.log").read_text().splitlines() if '"ERROR"' in line), sep="\n")


if __name__ == "__main__":
    main()
