"""How well faces are grouped into people, beside DBSCAN and Infomap, and how long that takes.

    python -m benchmarks.people quality LFW CFP PACK NEW_FOLDER [--poor FOLDER...] [--least-photos 10]
    python -m benchmarks.people speed NEW_FOLDER [--faces 1000000] [--shuffled] [--released CHECKOUT]

`quality` ingests without labels, and scores the accepted main faces against their folders' names. The peers get the
same vectors, and the threshold that gives them the best BCubed F. `--poor` adds folders of other photos, which are not
scored. `speed` groups synthetic faces, four a person, and then 1% more, of which half are new photos of known people.
`--released` also times the first cleanup of another checkout of facedex, on the same faces.
"""

import argparse
import os
import shutil
import subprocess
import time
from collections import Counter
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from sklearn.cluster import DBSCAN
from sklearn.metrics.cluster import contingency_matrix
from sklearn.neighbors import radius_neighbors_graph

from benchmarks.commands import FACEDEX, facedex, measured
from benchmarks.synthetic import BLOCK, Faces
from facedex import Gallery
from index.objects.opening import open_objects
from index.people.finding import faces_of_person
from index.tables.directory import Directory
from index.tables.parquet import list_column, vectors_of
from index.tables.view import View

THRESHOLDS = np.arange(0.36, 0.61, 0.02)  # for ArcFace-like packs
INFOMAP_NEIGHBOURS = 50


def scores(truth, groups):
    table = contingency_matrix(truth, groups, sparse=True).tocoo()
    both, people, found = table.data.astype(float), *(np.ravel(table.sum(axis)).astype(float) for axis in (1, 0))
    precision, recall = ((both**2 / sizes).sum() / len(truth) for sizes in (found[table.col], people[table.row]))
    pairs, true_pairs, found_pairs = ((counts * (counts - 1)).sum() for counts in (both, people, found))
    return {
        "BCubed F": 2 * precision * recall / (precision + recall),
        "pairwise F": 2 * pairs / (true_pairs + found_pairs),
        "BCubed precision": precision,
        "pairwise precision": pairs / max(1, found_pairs),
        "pairwise recall": pairs / true_pairs,
        "most people in a group": np.bincount(table.col).max(),
    }


def show(title, figures):
    print(f"{title}: " + ", ".join(f"{name} {round(float(value), 4):g}" for name, value in figures.items()), flush=True)


def stored(gallery, columns):
    """The accepted faces, and a number for each one's person. A face with no person is a group alone."""
    view = View.latest(open_objects(str(gallery)))
    faces = pa.concat_tables(view.searchable(view.stretches(), ["face_id", "photo", *columns]))
    people = Directory(view).people(faces["face_id"].to_pylist())
    return faces, np.where(people > 0, people, -np.arange(len(people))), view.snapshot.recipe.dimension


def dbscan(vectors):
    """Immich's rule: a group needs three faces."""
    graph = radius_neighbors_graph(vectors, 1 - THRESHOLDS[0], mode="distance", metric="cosine")
    for threshold in THRESHOLDS:
        groups = DBSCAN(eps=1 - threshold, min_samples=3, metric="precomputed").fit_predict(graph)
        yield threshold, np.where(groups >= 0, groups, -1 - np.arange(len(groups)))


def infomap(vectors):
    from infomap import Infomap

    cosines, nearest = faiss.knn(vectors, vectors, INFOMAP_NEIGHBOURS + 1, faiss.METRIC_INNER_PRODUCT)
    for threshold in THRESHOLDS:
        network = Infomap(two_level=True, directed=True, silent=True)
        faces, places = np.nonzero((cosines >= threshold) & (nearest != np.arange(len(vectors))[:, None]))
        network.add_links(
            zip(faces.tolist(), nearest[faces, places].tolist(), cosines[faces, places].tolist(), strict=True)
        )
        modules = network.run().modules()
        yield threshold, np.array([modules.get(face, -1 - face) for face in range(len(vectors))])


def compare(title, gallery, root, peers=(dbscan, infomap)):
    faces, people, dimension = stored(gallery, ["main", "embedding"])
    photos = [Path(photo) for photo in faces["photo"].to_pylist()]
    scored = faces["main"].to_numpy() & np.array([photo.is_relative_to(root) for photo in photos])
    photos = [photo.relative_to(root) for photo, is_scored in zip(photos, scored, strict=True) if is_scored]
    truth = np.array([photo.parts[0] for photo in photos])
    frontal = np.array(["frontal" in photo.parts for photo in photos])

    def figures(groups):
        found, groups = scores(truth, groups[scored]), groups[scored]
        if frontal.any():
            found["whole frontal sets"] = sum(len(set(groups[frontal & (truth == name)])) == 1 for name in set(truth))
        return found

    show(f"{title}, facedex", figures(people) | {"largest group": max(Counter(people).values())})
    for peer in peers:
        tried = {threshold: figures(groups) for threshold, groups in peer(vectors_of(faces, dimension))}
        best = max(tried, key=lambda threshold: tried[threshold]["BCubed F"])
        show(f"{title}, {peer.__name__} at {best:.2f}", tried[best])


def one_label(gallery, root, least):
    """Label one main face of each person with enough photos, and list that person's photos.

    A photo from another folder is surely wrong only if it is listed for its main face: a bystander may be the person.
    """
    faces, _, _ = stored(gallery, ["main"])
    main = {face["face_id"]: face["photo"] for face in faces.filter(faces["main"]).sort_by("face_id").to_pylist()}
    opened, tally = Gallery(gallery), Counter()
    for folder in sorted(root.iterdir()):
        own = set(map(str, folder.rglob("*.jpg")))
        if len(own) >= least:
            opened.label(face=next(face for face, photo in main.items() if photo in own), as_=folder.name)
            listed = {each.photo for each in opened.photos(person=folder.name).photos}
            as_main = set(map(main.get, faces_of_person(View.latest(open_objects(str(gallery))), folder.name)))
            tally.update(people=1, photos=len(own), listed=len(listed & own))
            tally.update(wrong=len((listed - own) & as_main), as_bystander=len(listed - own - as_main))
    print(f"one label on each person with {least} photos or more: {dict(tally)}")


def quality(given):
    folder = given.folder.resolve()
    folder.mkdir(parents=True)

    def ingest(source, gallery):
        return facedex("ingest", source, "--gallery", folder / gallery, "--model", given.pack)

    for name, root in (("lfw", given.lfw.resolve()), ("cfp", given.cfp.resolve())):
        ingest(root, name)
        compare(name, folder / name, root)
    lfw = given.lfw.resolve()
    if given.poor:
        shutil.copytree(folder / "lfw", folder / "poor")
        for source in given.poor:
            ingest(source, "poor")
        compare("lfw and poor faces", folder / "poor", lfw)
    one_label(shutil.copytree(folder / "lfw", folder / "named"), lfw, given.least_photos)
    for part in np.array_split(np.random.default_rng(0).permutation(sorted(lfw.rglob("*.jpg"))), 20):
        for photo in part:
            (copy := folder / "growing" / photo.relative_to(lfw)).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(photo, copy)
        ingest(folder / "growing", "parts")
    compare("lfw in 20 ingests", folder / "parts", folder / "growing", peers=())
    facedex("group", "--full", "--gallery", folder / "parts")
    compare("the same after group --full", folder / "parts", folder / "growing", peers=())


def write_vectors(path, blocks):
    """Each photo is named for its person."""
    schema = pa.schema([("photo", pa.string()), ("embedding", pa.list_(pa.float32()))])
    with pq.ParquetWriter(path, schema, compression="none", use_dictionary=False) as writer:
        for number, (people, vectors) in enumerate(blocks):
            photos = [f"{person}/{path.stem}-{number}-{row}" for row, person in enumerate(people.tolist())]
            writer.write_table(pa.table([photos, list_column(vectors)], schema=schema))


def speed(given):
    folder, source = given.folder.resolve(), Faces(512)
    folder.mkdir(parents=True)
    gallery, blocks = folder / "gallery", map(source.block, range(given.faces // BLOCK))
    if given.shuffled:  # so that a person's faces lie in different batches
        people, vectors = map(np.concatenate, zip(*blocks, strict=True))
        parts = np.array_split(np.random.default_rng(0).permutation(len(people)), len(people) // BLOCK)
        blocks = ((people[part], vectors[part]) for part in parts)
    write_vectors(folder / "first.parquet", blocks)
    half = given.faces // 200
    write_vectors(folder / "more.parquet", [source.block(given.faces // BLOCK, half), source.mated_probes(half)])

    def timed(title, *command):
        summary, seconds, peak = measured(*command, "--gallery", gallery)
        print(f"{title}: {seconds:.1f} s, {peak / 1e9:.1f} GB, {str(summary)[:100]}", flush=True)

    for title, file in (("first grouping", "first.parquet"), ("1% more", "more.parquet")):
        facedex("import", folder / file, "--gallery", gallery, FACEDEX_GROUPING="off")
        if file == "first.parquet":
            facedex("reindex", "--gallery", gallery)
        timed(title, "group")
        faces, people, _ = stored(gallery, [])
        show(title, scores([photo.partition("/")[0] for photo in faces["photo"].to_pylist()], people))
    timed("cleanup after those", "cleanup")
    timed("people", "people", "--limit", "1")
    if given.released:
        for command in (["import", folder / "first.parquet"], ["reindex"], ["cleanup"]):
            started, place = time.perf_counter(), ["--gallery", folder / "released"]
            environment = os.environ | {"PYTHONPATH": str(given.released)}
            command = [FACEDEX[0], "-c", "from flows.cli.app import main; main()", *command, *place]
            subprocess.run(command, cwd=given.released, env=environment, check=True, stdout=subprocess.DEVNULL)
        print(f"first cleanup of {given.released.name}: {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(required=True)
    first, second = commands.add_parser("quality"), commands.add_parser("speed")
    for name, kind in (("lfw", Path), ("cfp", Path), ("pack", str), ("folder", Path)):
        first.add_argument(name, type=kind)
    first.add_argument("--poor", type=Path, nargs="+")
    first.add_argument("--least-photos", type=int, default=10)
    first.set_defaults(run=quality)
    second.add_argument("folder", type=Path)
    second.add_argument("--faces", type=int, default=1_000_000)
    second.add_argument("--shuffled", action="store_true")
    second.add_argument("--released", type=Path)
    second.set_defaults(run=speed)
    arguments = parser.parse_args()
    arguments.run(arguments)
