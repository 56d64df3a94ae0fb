"""Random `kill -9`s of drivers and actors, while two ingests, a reindex, a regrouping and a cleanup share a gallery.

    python -m benchmarks.faults LFW PACK [--seaweedfs] [--kills 50] [--seed 0]

Between kills, photos are added, replaced, renamed and deleted, and people are erased. At the end the gallery must
hold the faces of one clean ingest, less the erased ones, with each labelled face in the person of that name.
With `--seaweedfs`, source and gallery are both buckets.
"""

import argparse
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import boto3
import numpy as np
import psutil
import pyarrow.parquet as pq
import ray

from benchmarks.commands import FACEDEX, facedex
from index.gallery.erasure import Target, erase
from index.log.leases import read_leases
from index.objects.opening import open_objects
from index.tables.job import Job
from index.tables.keys import content_hash
from tests import servers
from tests.people import people_of
from workers.cluster import runtime


def s3_root(stack, folder):
    os.environ.update(AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test", AWS_DEFAULT_REGION="us-east-1")
    os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(servers.seaweedfs(folder))
    boto3.Session().client("s3").create_bucket(Bucket="benchmark")
    return "s3://benchmark"


def faces_of(gallery, folder):
    facedex("export", folder / "faces.parquet", "--gallery", gallery)
    return pq.read_table(folder / "faces.parquet").sort_by("face_id").to_pylist()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lfw", type=Path)
    parser.add_argument("pack")
    parser.add_argument("--seaweedfs", action="store_true")
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    chance, unused = random.Random(given.seed), iter(sorted(given.lfw.rglob("*.jpg")))

    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        root = s3_root(stack, folder) if given.seaweedfs else str(folder)
        source, gallery = open_objects(f"{root}/photos"), f"{root}/gallery"
        with runtime.private_head():
            ray.init("local", num_cpus=4, include_dashboard=False, log_to_driver=False, logging_level="ERROR")
        stack.callback(ray.shutdown)
        os.environ.update(RAY_ADDRESS=runtime.address(), FACEDEX_GALLERY=gallery, FACEDEX_ACTORS="1")
        files, erased, tally = {}, set(), Counter()

        def put(key, data):
            source.put(key, data)
            files[key] = data

        def change():
            for path in (next(unused) for _ in range(8)):
                put(f"{path.parent.name}/{path.name}", path.read_bytes())
            replaced, renamed, copied, deleted = chance.sample(sorted(files), 4)
            put(replaced, next(unused).read_bytes())
            for key in (renamed, copied):
                put(f"{key}.jpg", files[key])
            for key in (renamed, deleted):
                source.delete(key)
                del files[key]

        def erase_someone():
            with Job(open_objects(gallery)) as job:
                photos = [row["photo"] for rows in job.view.scan("photos", ["photo"]) for row in rows.to_pylist()]
                if not photos:  # on a busy machine, every ingest so far may have been killed
                    return
                found = erase(job, Target(photos=[chance.choice(photos)]))
            erased.update(record.row["content"] for record in found.records)

        log = stack.enter_context((folder / "commands.log").open("a"))
        change()
        ingest = ["ingest", source.uri, "--labels", "folders", "--allow-deletions"]
        facedex(*ingest, "--model", given.pack)
        commands, running = [ingest, ingest, ["reindex"], ["group", "--full"], ["cleanup", "--grace", "0s"]], {}
        while tally["driver kills"] + tally["actor kills"] < given.kills:
            for slot, command in enumerate(commands):
                if slot not in running or running[slot].poll() is not None:
                    tally[f"{command[0]} ended {running[slot].returncode}" if slot in running else "slots"] += 1
                    running[slot] = subprocess.Popen([*FACEDEX, *command], stdout=subprocess.DEVNULL, stderr=log)
            change()
            time.sleep(chance.uniform(0.5, 4))
            if chance.random() < 0.2:
                erase_someone()
            print(dict(tally), file=sys.stderr, end="\r")
            with suppress(psutil.Error):
                # A driver is fair game once it holds a lease: a kill while it imports would prove little.
                leased = {int(lease.process.split()[-1]) for lease in read_leases(open_objects(gallery)).values()}
                victims = [("driver", each) for each in running.values() if each.pid in leased and each.poll() is None]
                family = psutil.Process().children(recursive=True)
                victims += [("actor", each) for each in family if each.name().startswith(("ray::_Host", "ray::_call"))]
                if victims:
                    kind, victim = chance.choice(victims)
                    victim.kill()
                    tally[f"{kind} kills"] += 1
        for process in running.values():
            process.wait()

        facedex(*ingest)
        purged = facedex("cleanup", "--grace", "0s")["erasures_purged"]
        facedex(*ingest, "--gallery", f"{root}/clean", "--model", given.pack)
        ours, clean = faces_of(gallery, folder), faces_of(f"{root}/clean", folder)
        clean = [face for face in clean if content_hash(files[face["photo"][len(source.uri) + 1 :]]) not in erased]
        found, wanted = (Counter((face["face_id"], face["identity"]) for face in each) for each in (ours, clean))
        print(f"{dict(tally)}; {len(erased)} erased, purged {purged}; {len(ours)} faces; check {facedex('check')}")
        print(f"lost {(wanted - found).total()}, doubled or resurrected {(found - wanted).total()}")
        messages = (folder / "commands.log").read_text()
        print("Failed runs said:", Counter(line for line in messages.splitlines() if line.startswith("facedex: ")))
        assert found == wanted
        assert purged
        assert all(
            face["name"] == face["identity"] for face in people_of(open_objects(gallery)).values() if face["identity"]
        )
        assert tally["cleanup ended 0"], "no cleanup ran to its end among the kills"
        assert "Traceback" not in messages, messages
        assert all(
            a["rejected"] or np.dot(a["embedding"], b["embedding"]) > 0.9999 for a, b in zip(ours, clean, strict=True)
        )


if __name__ == "__main__":
    main()
