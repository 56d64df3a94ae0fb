"""The query worker, with its load generator on the same cores.

    python -m benchmarks.serving GALLERY [--photos LFW --model PACK]

GALLERY is one that `benchmarks.index` has built; a linked copy of it is served. With a pack of the same dimension,
photos are timed too.
"""

import argparse
import asyncio
import http.client
import io
import json
import os
import shutil
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import numpy as np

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
    searcher = Searcher(View.latest(open_gallery(Settings.load(gallery=gallery))))
    here, there = [], []
    for at in range(0, 1000, 200):  # in turns, since the machine's speed drifts
        here += [timed(searcher.search, query[None], 10, 0.01)[1] for query in queries[at : at + 200]]
        ask = Client(port)  # the worker closes an idle connection
        there += [timed(ask.ok, VECTORS, body)[1] for body in bodies[at : at + 200]]
    print(f"one vector: {np.median(there) * 1e3:.2f} ms, in-process {np.median(here) * 1e3:.2f} ms")
    np.save(bulk := io.BytesIO(), queries)
    time.sleep(2)  # for that long after a quick request, a long one goes in small parts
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


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("gallery", type=lambda text: Path(text).resolve())
    parser.add_argument("--photos", type=lambda text: sorted(Path(text).resolve().rglob("*.jpg")))
    parser.add_argument("--model", type=find_pack)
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
        with servers.query_worker("--gallery", gallery) as (client, _):
            latencies(client.base_url.port, gallery, queries, bodies, given.photos)


if __name__ == "__main__":
    main()
