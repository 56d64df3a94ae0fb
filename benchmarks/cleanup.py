"""How well cleanup finds copies and wrong labels, and how long it takes.

    python -m benchmarks.cleanup quality LFW PACK NEW_FOLDER
    python -m benchmarks.cleanup speed GALLERY

`quality` adds 500 copies to LFW: half re-saved at JPEG quality 60 to 90, half resized to between 60% and 150%. It
also swaps the labels of 50 photos, in pairs, among people who have three photos or more. `speed` takes a gallery that
`benchmarks.index` has built, and times a first cleanup, a full reindex, and a cleanup after 1% more faces. With
those come 500 copies at a cosine of 0.985, and a fourth photo of each of 500 named people, under a second name.
"""

import argparse
import csv
import os
import shutil
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from PIL import Image

from benchmarks.commands import facedex, measured
from benchmarks.index import store
from benchmarks.synthetic import BLOCK, Faces, unit
from index.gallery.importing import import_rows
from index.objects.opening import open_objects
from index.tables.job import Job
from tests.galleries import rows_of

PLANTED = 500


def quality(lfw, pack, folder):
    random, photos, gallery = np.random.default_rng(0), folder / "photos", folder / "gallery"
    folder.mkdir(parents=True)
    originals = sorted(shutil.copytree(lfw, photos).rglob("*.jpg"))
    labels = {path: path.parent.name for path in originals}
    counts = Counter(labels.values())
    several = {labels[path]: path for path in random.permutation(originals) if counts[labels[path]] > 2}
    swapped = list(several.values())[:50]
    for a, b in zip(swapped[::2], swapped[1::2], strict=True):
        labels[a], labels[b] = labels[b], labels[a]
    copied = {}
    for number, path in enumerate(random.permutation(sorted(set(originals) - set(swapped)))[:500]):
        copy, side = path.with_stem(f"{path.stem}-copy"), int(250 * random.uniform(0.6, 1.5)) if number % 2 else 250
        Image.open(path).resize((side, side)).save(copy, quality=90 if number % 2 else int(random.integers(60, 91)))
        labels[copy], copied[str(copy)] = labels[path], str(path)
    with (folder / "labels.csv").open("w") as file:
        csv.writer(file).writerows([("photo", "identity"), *labels.items()])
    facedex("ingest", photos, "--gallery", gallery, "--model", pack, "--labels", folder / "labels.csv")
    shutil.copytree(gallery, folder / "before")

    summary = facedex("cleanup", "--gallery", gallery)
    facedex("export", folder / "faces.parquet", "--gallery", gallery)
    faces = {
        face["face_id"]: face for face in pq.read_table(folder / "faces.parquet").drop_columns("embedding").to_pylist()
    }
    group = {face["photo"]: face["copy_of"] or id_ for id_, face in faces.items() if face["identity"]}
    found = sum(group.get(copy, 1) == group.get(original) for copy, original in copied.items())
    joined = {
        tuple(sorted(Path(copied.get(each["photo"], each["photo"])).name for each in (face, faces[face["copy_of"]])))
        for face in faces.values()
        if face["copy_of"]
    }
    print(f"copies found: {found} of {len(copied)}; other photos folded: {[p for p in joined if p[0] != p[1]]}")
    misfits = {misfit["photo"]: misfit["suggested"] for misfit in summary["misfit_faces"]}
    print(
        f"swapped labels reported: {sum(str(path) in misfits for path in swapped)} of {len(swapped)}, "
        f"{sum(misfits.get(str(path)) == path.parent.name for path in swapped)} with the right name; "
        f"{len(set(misfits) - set(map(str, swapped)))} other faces and {len(summary['same_person'])} pairs reported; "
        f"{summary['seconds']} s"
    )


def speed(original):
    def show(title, *command):
        summary, seconds, peak = measured(*command, "--gallery", gallery)
        counts = {name: value for name, value in summary.items() if type(value) is int and value}
        print(f"{title}: {seconds:.1f} s, {peak / 1e9:.1f} GB, {counts}", flush=True)
        return summary

    with tempfile.TemporaryDirectory(dir=original.parent) as folder:
        gallery = shutil.copytree(original, Path(folder, "gallery"), copy_function=os.link)
        with Job(open_objects(str(gallery))) as job:
            faces, source = job.head.faces, Faces(job.head.recipe.dimension)
            people, photos = source.block(2 + faces // BLOCK, 4 * PLANTED)
            is_later = np.arange(len(photos)) % 4 == 3
            known = [f"person {number}" for number in people[~is_later] - people[0]]
            import_rows(job, rows_of(photos[~is_later], identities=known, folder="/known"))
        show("first cleanup", "cleanup")
        show("full reindex", "reindex", "--full")
        with Job(open_objects(str(gallery))) as job:
            vectors = source.block(1 + faces // BLOCK, min(BLOCK, faces // 100))[1]
            store(job, vectors, np.arange(faces, faces + len(vectors)))
            copies = unit(0.985 * source.block(1)[1][:PLANTED] + 0.173 * source.strangers(PLANTED))
            import_rows(job, rows_of(copies, folder="/copies"))
            names = [f"again {number}" for number in range(PLANTED)]
            import_rows(job, rows_of(photos[is_later], identities=names, folder="/again"))
        summary = show("cleanup, 1% new", "cleanup")
        twice = {name for pair in summary["same_person"] for name in pair["identities"]} & set(names)
        print(f"of {PLANTED} each: {summary['duplicates_folded']} copies folded, {len(twice)} second names reported")
        show("erase", "erase", "--identity", "person 7")
        show("cleanup after the erasure", "cleanup", "--grace", "0s")
        show("check", "check")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=["quality", "speed"])
    parser.add_argument("paths", nargs="+", type=lambda text: Path(text).resolve())
    given = parser.parse_args()
    {"quality": quality, "speed": speed}[given.what](*given.paths)
