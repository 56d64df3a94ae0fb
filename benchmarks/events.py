"""Events and S3.

    python -m benchmarks.events up|sqs|latency|scale|listing LFW PACK

up       under `facedex up` on a folder: from a drop or a deletion to its effect over HTTP, and a burst of 2,000 photos
sqs      the same delays with a bucket that notifies a queue, on moto
latency  ingest of 2,000 photos from a folder, from SeaweedFS, and from SeaweedFS with 30 ms added to each request
scale    an event batch of 20 photos in a gallery of 10,000 photo rows, and in one of 10 million
listing  an ingest with nothing new of a million keys, from a loopback server that only lists
"""

import argparse
import asyncio
import bisect
import json
import os
import shutil
import signal
import subprocess
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, chdir, contextmanager
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import boto3
import httpx
import numpy as np
import psutil
import pyarrow as pa

from benchmarks.commands import FACEDEX, facedex, measured
from benchmarks.faults import s3_root
from benchmarks.index import timed
from flows.events import ingest_events
from index.log.commits import Log
from index.objects.opening import open_objects
from index.tables.compaction import compact
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.segments import Edit, write_segment
from schemas.settings import Settings
from schemas.tables import PHOTOS, table_of
from tests import servers
from workers.cluster import runtime
from workers.models.gallery_pack import ensure_gallery

BURST = 2000
KEYS = {"AWS_ACCESS_KEY_ID": "test", "AWS_SECRET_ACCESS_KEY": "test", "AWS_DEFAULT_REGION": "us-east-1"}


@contextmanager
def running_up(source, pack):
    command = [*FACEDEX, "up", source, "--model", pack, "--port", str(servers.free_port()), "--json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        try:
            addresses, seconds = timed(process.stdout.readline)
            print(f"up answered after {seconds:.0f} s")
            with httpx.Client(base_url=json.loads(addresses)["query_worker"], timeout=60) as client:
                yield client
        finally:
            process.send_signal(signal.SIGINT)


def delays(client, source, photos):
    def shown(data, wanted):
        def agrees():
            time.sleep(0.05)
            hits = client.post("/v1/search", content=data).json()["results"][0]["faces"][0]["hits"]
            return any(hit["score"] > 0.999 for hit in hits) == wanted

        seconds = timed(servers.wait_until, agrees)[1]
        time.sleep(1)
        return seconds

    found, gone = [], []
    for path in photos[:8]:
        source.put(path.name, path.read_bytes())
        found.append(shown(path.read_bytes(), True))
        if path != photos[0]:  # an empty source would be taken for a lost disk
            source.delete(path.name)
            gone.append(shown(path.read_bytes(), False))
    print(
        f"first photo {found[0]:.1f} s; then found in {np.round(found[1:], 1)} s, gone in {np.round(gone, 1)} s",
        flush=True,
    )


def copied(photos, folder):
    for path in photos:
        (folder / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / path.parent.name / path.name)
    return folder


def up(photos, pack, stack):
    Path("watched").mkdir()
    with running_up("watched", pack) as client:
        delays(client, open_objects("watched"), photos[-8:])
        started, log = time.monotonic(), Log(open_objects("gallery"))
        copied(photos[:BURST], Path("watched"))
        servers.wait_until(lambda: time.sleep(0.2) or sum(log.require().counted("photos").values()) > BURST, 300)
        burst = time.monotonic() - started
    batch = facedex("ingest", "watched", "--gallery", "batch", "--model", pack)["seconds"]
    print(f"burst {burst:.1f} s, copying included; the same as one ingest {batch:.1f} s, {batch / burst:.0%}")


def sqs(photos, pack, stack):
    os.environ.update(KEYS, AWS_ENDPOINT_URL=stack.enter_context(servers.moto()))
    s3, queues = (boto3.Session().client(name) for name in ("s3", "sqs"))
    os.environ["FACEDEX_SQS_URL"] = url = queues.create_queue(QueueName="events")["QueueUrl"]
    arn = queues.get_queue_attributes(QueueUrl=url, AttributeNames=["QueueArn"])["Attributes"]["QueueArn"]
    s3.create_bucket(Bucket="photos")
    rule = {"QueueArn": arn, "Events": ["s3:ObjectCreated:*", "s3:ObjectRemoved:*"]}
    s3.put_bucket_notification_configuration(Bucket="photos", NotificationConfiguration={"QueueConfigurations": [rule]})
    with running_up("s3://photos", pack) as client:
        delays(client, open_objects("s3://photos"), photos[-8:])


def delayed(url, seconds):
    """A proxy that holds back whatever a client sends first after a reply."""

    async def connection(reader, writer):
        async def pipe(source, sink, outward):
            nonlocal replied
            while data := await source.read(1 << 18):
                if outward and replied:
                    await asyncio.sleep(seconds)
                replied = not outward
                sink.write(data)
            sink.close()

        replied = True
        far_reader, far_writer = await asyncio.open_connection("127.0.0.1", urlsplit(url).port)
        await asyncio.gather(pipe(reader, far_writer, True), pipe(far_reader, writer, False), return_exceptions=True)

    async def forever():
        await (await asyncio.start_server(connection, "127.0.0.1", port)).serve_forever()

    port = servers.free_port()
    threading.Thread(target=lambda: asyncio.run(forever()), daemon=True).start()
    return f"http://127.0.0.1:{port}"


def latency(photos, pack, stack):
    root, local = s3_root(stack, Path.cwd()), copied(photos[:BURST], Path("local"))
    with ThreadPoolExecutor(8) as threads:
        list(threads.map(lambda path: open_objects(root).put(str(path), path.read_bytes()), local.rglob("*.jpg")))
    direct = os.environ["AWS_ENDPOINT_URL"]
    places = {"folder": (".", direct), "SeaweedFS": (root, direct), "with 30 ms": (root, delayed(direct, 0.03))}
    rates = {title: [] for title in places}
    for turn in range(3):
        for number, (title, (base, url)) in enumerate(places.items()):
            flags = "--gallery", f"{base}/gallery-{turn}-{number}", "--model", pack
            before = servers_seconds()
            seconds = facedex("ingest", f"{base}/local", *flags, AWS_ENDPOINT_URL=url)["seconds"]
            rates[title].append(BURST / np.array([seconds, seconds - (servers_seconds() - before) / os.cpu_count()]))
    for title, each in rates.items():
        print(title, "{:.0f} photos/s, and {:.0f} without the servers' processor time".format(*np.median(each, axis=0)))


def servers_seconds():
    """The processor time of SeaweedFS, and of the delaying proxy in this process."""
    weeds = (child for child in psutil.Process().children() if child.name() == "weed")
    return time.process_time() + sum(sum(weed.cpu_times()[:2]) for weed in weeds)


def with_photo_rows(gallery, pack, count, prefix):
    ensure_gallery(objects := open_objects(gallery), Settings.load(model=pack))
    with Job(objects) as job:
        for first in range(0, count, 100_000):
            numbers = range(first, min(count, first + 100_000))
            names = [f"{prefix}{key_named(number)}" for number in numbers]
            same = {"status": "no_face", "faces": 0, "version": "v", "levels": ["standard"]}
            columns = {
                name: pa.repeat(pa.scalar(value, PHOTOS.field(name).type), len(names)) for name, value in same.items()
            }
            columns |= {"key": keys_of(names), "photo": names, "content": [f"{number:032x}" for number in numbers]}
            job.commit([write_segment(objects, job.id, Edit({"photos": table_of(PHOTOS, columns)}))])
            compact(job)
    return gallery


def key_named(number):
    return f"{number // 1000:05d}/{number:08d}.jpg"


def scale(photos, pack, stack):
    galleries = [with_photo_rows(f"gallery-{count}", pack, count, "/elsewhere/") for count in (10_000, 10_000_000)]
    stack.enter_context(runtime.connected())
    times = []
    for at in range(0, 140, 20):
        source = copied(photos[at : at + 20], Path("source").absolute())
        names = [str(source / path.parent.name / path.name) for path in photos[at : at + 20]]
        times.append([timed(ingest_events, str(source), Settings.load(gallery=each), names)[1] for each in galleries])
    print("10,000 rows {:.2f} s, 10 million {:.2f} s".format(*np.median(times[1:], axis=0)))


def listing(photos, pack, stack):
    class Lister(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            query = dict(parse_qsl(urlsplit(self.path).query))
            start = bisect.bisect(keys, query.get("start-after", ""))
            items = (
                f"<Contents><Key>{key}</Key><LastModified>2026-01-02T03:04:05.000Z</LastModified><ETag>v</ETag>"
                "<Size>9</Size><StorageClass>STANDARD</StorageClass></Contents>"
                for key in keys[start : start + 1000]
            )
            more = start + 1000 < len(keys) and "delimiter" not in query
            if "delimiter" in query:
                items = (f"<CommonPrefixes><Prefix>{key[:6]}</Prefix></CommonPrefixes>" for key in keys[::1000])
            body = (
                f"<ListBucketResult><IsTruncated>{str(more).lower()}</IsTruncated>{''.join(items)}</ListBucketResult>"
            )
            self.wfile.write(f"HTTP/1.1 200 OK\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode())

    keys = list(map(key_named, range(1_000_000)))
    with_photo_rows("gallery", pack, len(keys), "s3://photos/")
    os.environ.update(KEYS, AWS_ENDPOINT_URL=stack.enter_context(servers.handled_by(Lister)))
    alone = timed(lambda: sum(1 for _ in open_objects("s3://photos").entries()))[1]
    summary, seconds, peak = measured("ingest", "s3://photos")
    assert summary["photos_unchanged"] == len(keys)
    print(f"the listing alone {alone:.0f} s; ingest {seconds:.0f} s, {peak / 1e6:.0f} MB")


if __name__ == "__main__":
    runs = {run.__name__: run for run in (up, sqs, latency, scale, listing)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=runs)
    parser.add_argument("lfw", type=lambda text: sorted(Path(text).resolve().rglob("*.jpg")))
    parser.add_argument("pack", type=lambda text: str(Path(text).resolve()) if os.path.exists(text) else text)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder), ExitStack() as stack:
        runs[given.what](given.lfw, given.pack, stack)
