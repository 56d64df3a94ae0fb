"""Galleries that an earlier release wrote, opened and worked on by this code.

    python -m benchmarks.upgrade CHECKOUT LFW PACK FOLDER

CHECKOUT is a copy of the earlier release. It makes a gallery in a folder with an IVF-PQ index, and one on SeaweedFS
with an exact index and a pack that it trained. Both have labels, a rename, a deleted photo and an erasure. This code
must then show the same faces and hits, and run the commands and routes of that release's docs.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
from contextlib import ExitStack, chdir
from pathlib import Path

import boto3
import numpy as np
import pyarrow.parquet as pq

from benchmarks.commands import facedex
from benchmarks.events import KEYS, copied
from benchmarks.synthetic import Faces
from tests import servers
from tests.galleries import vector_file


def earlier(checkout):
    def run(*arguments):
        command = [sys.executable, "-m", "flows.cli", *map(str, arguments), "--json"]
        done = subprocess.run(
            command, env=os.environ | {"PYTHONPATH": str(checkout)}, stdout=subprocess.PIPE, check=True
        )
        return json.loads(done.stdout)

    return run


def contents(run, probe, columns=None):
    run("export", "faces.parquet")
    faces = pq.read_table("faces.parquet", columns=columns).sort_by("face_id")
    status, hits = run("status"), run("search", probe)["results"][0]["faces"][0]["hits"]
    counts = [status[name] for name in ("photos", "faces", "deleted_photos", "identities", "index", "model")]
    return faces, counts, [hit["face_id"] for hit in hits if hit["score"] > 0.5]


def make(old, people, pack, vectors):
    old("ingest", "photos", "--labels", "folders", "--model", pack)
    if vectors:
        old("import", vector_file(Path("vectors.parquet"), Faces(128).block(0)[1]))
    old("reindex")
    old("label", "--identity", people[0].name, "--as", "Renamed")
    old("erase", "--identity", people[1].name)
    min(Path("photos", people[2].name).iterdir()).rename("deleted.jpg")
    old("ingest", "photos", "--labels", "folders")


def work_on(people, probe, pack, vectors):
    """The commands and routes of the earlier docs, and what they must still do."""
    before = facedex("status")["faces"]
    shutil.move("deleted.jpg", Path("photos", people[2].name, "back.jpg"))
    facedex("ingest", "photos", "--labels", "folders")
    facedex("export", "faces.parquet")
    names = set(pq.read_table("faces.parquet")["identity"].to_pylist())
    assert ("Renamed" in names, people[0].name in names, people[1].name in names) == (True, False, False)
    assert facedex("status")["faces"] > before
    hit = facedex("search", probe, "--k", 3, "--per-identity")["results"][0]["faces"][0]["hits"][0]
    assert hit["match"]
    np.save("probes.npy", Faces(128).strangers(2))
    for command in (
        ("search", "--vectors", "probes.npy"),
        ("compare", probe, probe),
        ("export", "photos.parquet", "--photos"),
        ("reindex", "--plan", 10**9),
        ("label", "--face", hit["face_id"], "--as", "Ana"),
        ("cleanup", "--dry-run", "--unseen-for", "365d"),
        ("reindex",),
        ("erase", "--like", min(people[4].iterdir()), "--yes"),
    ):
        facedex(*command)
    face = f"/v1/faces/{hit['face_id']}"
    with servers.query_worker() as (client, _):
        for route in ("/v1/search", "/v1/identify"):
            client.post(route, content=probe.read_bytes()).raise_for_status()
        client.post("/v1/compare", files={"a": probe.read_bytes(), "b": probe.read_bytes()}).raise_for_status()
        client.post("/v1/search/vectors", json={"vectors": np.load("probes.npy").tolist(), "k": 2}).raise_for_status()
        for route in (face, f"{face}/similar", f"{face}/crop", "/v1/identities/Renamed", "/v1/status", "/metrics"):
            client.get(route).raise_for_status()
        client.delete(f"/v1/identities/{people[5].name}").raise_for_status()
    assert facedex("cleanup", "--grace", "0s")["erasures_purged"]
    if not vectors:
        facedex("migrate", "--model", pack)
    assert facedex("check")["ok"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("checkout", "lfw", "pack", "folder"):
        parser.add_argument(name, type=lambda text: Path(text).resolve())
    given = parser.parse_args()
    people = [folder for folder in sorted(given.lfw.iterdir()) if len(list(folder.iterdir())) >= 3][:40]
    old, probe = earlier(given.checkout), min(people[3].iterdir())
    for vectors in (True, False):
        (folder := given.folder / ("folder" if vectors else "s3")).mkdir(parents=True)
        with chdir(folder), ExitStack() as stack:
            copied([photo for person in people for photo in person.iterdir()], Path("photos"))
            os.environ.update(FACEDEX_GALLERY=str(folder / "gallery"), FACEDEX_CACHE=str(folder / "cache"))
            pack = given.pack
            if not vectors:
                os.environ.update(KEYS, AWS_ENDPOINT_URL=stack.enter_context(servers.seaweedfs(folder)))
                boto3.Session().client("s3").create_bucket(Bucket="upgrade")
                os.environ["FACEDEX_GALLERY"] = "s3://upgrade/gallery"
                pack = old("train", "photos", "--model", pack, "--out", "trained", "--force")["pack"]
            make(old, people, pack, vectors)
            before = contents(old, probe)
            assert facedex("check")["ok"]
            assert contents(facedex, probe, before[0].column_names) == before
            work_on(people, probe, given.pack, vectors)
            print(f"{os.environ['FACEDEX_GALLERY']}: {before[1]}: the same, and all commands work", flush=True)


if __name__ == "__main__":
    main()
