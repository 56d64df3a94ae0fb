"""Building and searching an index of synthetic faces, beside hand-built FAISS indexes.

    python -m benchmarks.index FOLDER --faces 1000000 [--dimension 512] [--peers] [--real GALLERY]

FOLDER keeps the gallery, the probes and their exact answers between runs; 10M x 512 needs 45 GB there. Half of
the timed queries are strangers. Agreement is the share of the others whose first hit is exact search's. Each peer
is given the least `nprobe` that reaches facedex's agreement, or 99.5% if that is lower. `--real` mixes in the
faces of a labelled gallery of the same dimension, and makes mated probes of one photo of each of its people.
"""

import argparse
import os
import shutil
import time
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa

from benchmarks.commands import facedex, measured
from benchmarks.synthetic import BLOCK, Faces
from index.gallery.importing import import_rows
from index.log.commits import Log
from index.objects.opening import open_gallery, open_objects
from index.search.ranking import exact
from index.search.searcher import Searcher
from index.tables.compaction import compact
from index.tables.job import Job
from index.tables.parquet import list_column, vectors_of
from index.tables.view import View
from schemas.log import Recipe
from schemas.settings import Settings

MATED = 4000
K = 10
PEERS = [
    "IVF{lists},PQ64np",
    "OPQ64,IVF{lists},PQ64np",
    "IVF{lists},PQ128x4fs,Refine(SQfp16)",
    "PCAR256,IVF{lists},PQ64x4fs,Refine(SQfp16)",
    "PCAR256,IVF{lists},PQ64x4fsr,Refine(SQfp16)",
    "PCAR256,IVF{twice},PQ64x4fs,Refine(SQfp16)",
]


def timed(function, *arguments, rounds=1):
    """The result, and the least of the times."""
    times = []
    for _ in range(rounds):
        started = time.perf_counter()
        result = function(*arguments)
        times.append(time.perf_counter() - started)
    return result, min(times)


class Data:
    def __init__(self, faces, dimension, real):
        self.faces, self.generator = faces, Faces(dimension)
        self.real = np.empty((0, dimension), np.float32)
        self.mated = self.generator.mated_probes(MATED)[1]
        if real:
            view = View.latest(open_gallery(Settings.load(gallery=real)))
            rows = pa.concat_tables(view.searchable(view.stretches(), ["identity", "embedding"]))
            rows = rows.filter(rows["identity"].is_valid())
            _, firsts, counts = np.unique(rows["identity"].to_pylist(), return_index=True, return_counts=True)
            vectors = vectors_of(rows, dimension)
            self.mated, self.real = vectors[firsts[counts > 1]], np.delete(vectors, firsts[counts > 1], axis=0)
        self.queries = np.vstack([self.mated, self.generator.strangers(len(self.mated))])

    def blocks(self):
        """Vectors, with their row numbers."""
        for number in range(self.faces // BLOCK):
            vectors = self.generator.block(number)[1]
            if number == 0:
                vectors[: len(self.real)] = self.real
            yield vectors, np.arange(number * BLOCK, (number + 1) * BLOCK)


def store(job, vectors, rows):
    names = pa.array([f"person {row // 4}" for row in rows.tolist()])
    import_rows(
        job, pa.table({"photo": list(map(str, rows.tolist())), "identity": names, "embedding": list_column(vectors)})
    )
    compact(job)


def prepare(folder, data):
    """Fill the gallery and find the exact answers, in one pass over the data."""
    if not (folder / "truth.npy").exists():
        shutil.rmtree(folder / "gallery", ignore_errors=True)
        objects = open_objects(str(folder / "gallery"))
        Log(objects).create(Recipe(dimension=data.queries.shape[1]))
        with Job(objects) as job:
            stored = (store(job, *block) or block for block in data.blocks())
            np.save(folder / "truth.npy", exact(data.mated, stored, 1).rows[:, 0])
    return np.load(folder / "truth.npy")


def measure_facedex(folder, data, truth, build):
    gallery = str(folder / "gallery")
    if build:
        summary, _, peak = measured("reindex", "--gallery", gallery, "--full")
        print(f"full build: {summary}, peak {peak / 1e9:.2f} GB", flush=True)
    view = View.latest(open_gallery(Settings.load(gallery=gallery)))
    release = view.snapshot.release
    searcher = Searcher(view)
    found, seconds = timed(searcher.nearest, data.queries, K, rounds=3)
    firsts = found.faces["photo"].take(found.ranking.rows[: len(truth), 0]).to_pylist()
    agreement = np.mean(np.array(firsts, int) == truth)
    single = np.median([timed(searcher.search, query[None], K, 0.01)[1] for query in data.queries[::20]])
    print(
        f"facedex: agreement {agreement:.2%}, {len(data.queries) / seconds:,.0f} queries/s, "
        f"one query {single * 1e3:.1f} ms, "
        f"{release.tuning.probes / release.training.lists:.1%} scanned, {release.tuning}, "
        f"{sum(shard.codes.size for shard in release.shards) / release.faces:.1f} bytes a face",
        flush=True,
    )
    return agreement, searcher


def measure_growth(folder, data):
    """On a copy, so that the gallery stays as the exact answers know it."""
    copy = shutil.copytree(folder / "gallery", folder / "grown", copy_function=os.link)
    with Job(open_objects(str(copy))) as job:
        count = data.faces // 100
        store(job, data.generator.strangers(count), np.arange(data.faces, data.faces + count))
    print(f"1% more: {facedex('reindex', '--gallery', copy)}", flush=True)
    shutil.rmtree(copy)


def measure_peer(layout, vectors, data, truth, wanted, searcher):
    def build():
        index = faiss.index_factory(vectors.shape[1], layout, faiss.METRIC_INNER_PRODUCT)
        index.train(vectors[:: max(1, len(vectors) // (40 * faiss.extract_index_ivf(index).nlist))])
        index.add(vectors)
        return index

    def agreement(probes):
        lists.nprobe = probes
        return np.mean(index.search(data.mated, K)[1][:, 0] == truth)

    index, build_seconds = timed(build)
    lists = faiss.extract_index_ivf(index)
    refines = isinstance(index, faiss.IndexRefine)
    if not refines:  # on its own, it never reaches the agreement
        index = faiss.IndexRefineFlat(index, faiss.swig_ptr(vectors))
    results = []
    for index.k_factor in (3, 10) if refines else (4,):
        low, high = lists.nlist // 8, lists.nlist // 2
        while high > low * 1.1:
            middle = round((low * high) ** 0.5)
            low, high = (low, middle) if agreement(middle) >= wanted else (middle, high)
        reached = agreement(high)
        results.append((reached >= wanted, 1 / timed(index.search, data.queries, K)[1], high, index.k_factor, reached))
    _, _, lists.nprobe, index.k_factor, reached = max(results)
    pairs = [
        [timed(search, data.queries, K)[1] for search in (index.search, searcher.nearest)]
        for _ in range(3 if refines else 1)
    ]
    theirs, ours = np.min(pairs, axis=0)
    print(
        f"{layout}: build {build_seconds:.0f} s, nprobe {lists.nprobe}, {index.k_factor * K:.0f} refined, "
        f"agreement {reached:.2%}, "
        f"{len(data.queries) / theirs:,.0f} queries/s; "
        f"facedex beside it {len(data.queries) / ours:,.0f}, {theirs / ours:.2f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faces", type=int, default=1_000_000, help=f"a multiple of {BLOCK}")
    parser.add_argument("--dimension", type=int, default=512)
    parser.add_argument("--real")
    parser.add_argument("--peers", nargs="*", help="factory strings; alone, a built-in list")
    parser.add_argument("--no-build", action="store_true", help="search the release that an earlier run left")
    options = parser.parse_args()

    data = Data(options.faces, options.dimension, options.real)
    folder = options.folder / f"{options.faces}x{options.dimension}{'-real' if options.real else ''}"
    truth = prepare(folder, data)
    agreement, searcher = measure_facedex(folder, data, truth, not options.no_build)
    if not options.no_build:
        measure_growth(folder, data)
    if options.peers is not None:
        vectors = np.vstack([vectors for vectors, _ in data.blocks()])
        lists = searcher.snapshot.release.training.lists
        for layout in options.peers or PEERS:
            measure_peer(
                layout.format(lists=lists, twice=2 * lists), vectors, data, truth, min(agreement, 0.995), searcher
            )


if __name__ == "__main__":
    main()
