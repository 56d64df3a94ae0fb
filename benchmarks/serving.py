"""The query worker, with its load generator on the same cores.

    python -m benchmarks.serving GALLERY [--photos LFW --model PACK] [--soak SECONDS]

GALLERY is one that `benchmarks.index` has built; a linked copy of it is served. With a pack of the same dimension,
photos are timed too, and `--soak` keeps up a load while an ingest, a reindex and an erasure land.
"""

import argparse
import asyncio
import http.client
import io
import json
import os
import shutil
import tempfile
import threading
import time
from collections import Counter
from contextlib import chdir
from pathlib import Path

import numpy as np
import psutil

from benchmarks.commands import facedex, own_memory
from benchmarks.index import timed
from benchmarks.synthetic import Faces
from index.objects.opening import open_gallery, open_objects
from index.search.searcher import Searcher
from index.tables.job import Job
from index.tables.view import View
from schemas.log import Change
from schemas.settings import Settings
from tests import servers
from workers.models.gallery_pack import model_of
from workers.vision.packs import find_pack

VECTORS = "/v1/search/vectors"


class Client:
    def __init__(self, port):
        self._connection = http.client.HTTPConnection("127.0.0.1", port)

    def __call__(self, route, body=None, method="POST", headers=None):
        self._connection.request(method, route, body, headers or {})
        reply = self._connection.getresponse()
        return reply.status, reply.read()

    def ok(self, *request):
        status, body = self(*request)
        assert status < 300, body
        return body


def throughput(port, bodies, clients, seconds=5):
    async def client(number):
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        done = 0
        while time.monotonic() < deadline:
            body = bodies[(number + done * clients) % len(bodies)]
            writer.write(
                f"POST {VECTORS} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
            )
            head = await reader.readuntil(b"\r\n\r\n")
            assert b" 200 " in head
            await reader.readexactly(int(head.split(b"content-length: ")[1].split()[0]))
            done += 1
        writer.close()
        return done

    async def everyone():
        return sum(await asyncio.gather(*map(client, range(clients))))

    deadline = time.monotonic() + seconds
    return asyncio.run(everyone()) / seconds


def latencies(port, gallery, queries, bodies, photos):
    ask, searcher = Client(port), Searcher(View.latest(open_gallery(Settings.load(gallery=gallery))))
    here, there = [], []
    for at in range(0, 1000, 200):  # in turns, since the machine's speed drifts
        here += [timed(searcher.search, query[None], 10, 0.01)[1] for query in queries[at : at + 200]]
        there += [timed(ask.ok, VECTORS, body)[1] for body in bodies[at : at + 200]]
    print(f"one vector: {np.median(there) * 1e3:.2f} ms, in-process {np.median(here) * 1e3:.2f} ms")
    np.save(bulk := io.BytesIO(), queries)
    rounds = [
        [timed(searcher.search, queries, 10, 0.01)[1], timed(Client(port).ok, VECTORS, bulk.getvalue())[1]]
        for _ in range(2)
    ]
    inside, outside = len(queries) / np.min(rounds, axis=0)
    print(f"bulk: {outside:,.0f} queries/s, in-process {inside:,.0f}, {outside / inside:.0%}")
    one, many = (throughput(port, bodies, clients) for clients in (1, 32))
    print(f"1 client {one:,.0f}/s, 32 clients {many:,.0f}/s, {many / one:.1f}x")
    if photos:
        ask = Client(port)
        times = [timed(ask.ok, "/v1/search", path.read_bytes())[1] for path in photos[::25]]
        print(f"a portrait: {np.median(times) * 1e3:.1f} ms", flush=True)


def soak(port, process, gallery, bodies, photos, seconds):
    def load(requests):
        ask = Client(port)
        while time.monotonic() < end:
            for route, body in requests:
                time.sleep(0.05)
                gone = erased[:]
                status, reply = ask(route, body)
                tally[status] += 1
                tally["erased faces shown"] += any(face.encode() in reply for face in gone)
                tally["shown before"] += victim.encode() in reply

    tally, erased, end = Counter(), [], time.monotonic() + seconds
    source = Path("source")
    for path in photos[:1500]:
        (source / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, source / path.parent.name)
    victim = Counter(path.parent.name for path in photos[:1500]).most_common(1)[0][0]
    probe = next((source / victim).iterdir()).read_bytes()
    loads = [[(VECTORS, body) for body in bodies[:20]]] * 2 + [[("/v1/search", probe)]]
    threads = [threading.Thread(target=load, args=(each,)) for each in loads]
    for thread in threads:
        thread.start()
    steps = {
        1: lambda: facedex("ingest", source, "--gallery", gallery, "--labels", "folders"),
        4: lambda: facedex("reindex", "--gallery", gallery),
        5: lambda: erased.extend(json.loads(Client(port).ok(f"/v1/identities/{victim}", None, "DELETE"))["face_ids"]),
    }
    memory = []
    for tenth in range(1, 11):
        time.sleep(max(0, end - seconds * (1 - tenth / 10) - time.monotonic()))
        memory.append(round(own_memory(psutil.Process(process.pid)) / 1e6))
        steps.get(tenth, lambda: None)()
        assert tenth not in steps or time.monotonic() < end, "the load ended first; give a longer --soak"
    for thread in threads:
        thread.join()
    print(f"soak: {dict(tally)}, {len(erased)} erased; MB at each tenth: {memory}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gallery", type=lambda text: Path(text).resolve())
    parser.add_argument("--photos", type=lambda text: sorted(Path(text).resolve().rglob("*.jpg")))
    parser.add_argument("--model", type=find_pack)
    parser.add_argument("--soak", type=int)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=given.gallery.parent) as folder, chdir(folder):
        gallery = str(shutil.copytree(given.gallery, Path(folder, "gallery"), copy_function=os.link))
        with Job(open_objects(gallery)) as job:
            recipe = job.head.recipe
            if given.model:
                job.publish(lambda _: Change(recipe=recipe.model_copy(update={"model": model_of(given.model)})))
        faces = Faces(recipe.dimension)
        queries = np.random.default_rng(0).permutation(np.vstack([faces.mated_probes(5000)[1], faces.strangers(5000)]))
        bodies = [json.dumps({"vectors": [query.tolist()]}).encode() for query in queries[:1000]]
        with servers.query_worker("--gallery", gallery) as (client, process):
            latencies(client.base_url.port, gallery, queries, bodies, given.photos)
            if given.soak:
                soak(client.base_url.port, process, gallery, bodies, given.photos, given.soak)


if __name__ == "__main__":
    main()
