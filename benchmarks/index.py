"""Building and searching an index of synthetic faces, beside hand-built FAISS indexes.

    python -m benchmarks.index FOLDER --faces 1000000 [--kind four] [--dimension 512] [--peers] [--real GALLERY]

The vectors are imported with no labels, and facedex groups them. FOLDER keeps the gallery and the exact answers between
runs; 10M x 512 needs 75 GB there. Half of the timed queries are strangers. Agreement is the share of the others whose
first hit is exact search's. Each peer is given the least `nprobe` that reaches facedex's agreement, or 99.5% if that
is lower. `--real` mixes in the faces of a labelled gallery, turned into the dimension by a random rotation, and makes
mated probes of one photo of each of its people.
"""

import argparse
import math
import os
import shutil
import time
from functools import partial
from pathlib import Path

import faiss
import numpy as np
import pyarrow as pa

from benchmarks.commands import facedex, measured
from benchmarks.synthetic import BLOCK, Archive, Faces, Families, Studio
from index.gallery.importing import import_rows
from index.log.commits import Log
from index.objects.opening import open_gallery, open_objects
from index.search.ranking import Ranking, exact
from index.search.searcher import Searcher
from index.tables.compaction import compact
from index.tables.job import Job
from index.tables.parquet import list_column, vectors_of
from index.tables.view import View
from schemas.log import Recipe
from schemas.settings import Settings

KINDS = {"four": Faces, "one": partial(Faces, photos=1), "archive": Archive, "studio": Studio, "families": Families}
MATED = 5000
K, ALL_MATCHES = 10, 100
FPIR = 0.01
PEERS = [  # {lists} is 2,048 at a million faces, and 8,192 at ten million
    "PCAR256,IVF{lists},PQ32x4fsr",
    "PCAR256,IVF{lists},PQ64x4fs",
    "PCAR256,IVF{lists},PQ32x4fs",
    "PCAR256,IVF{half},PQ32x4fsr",
    "PCAR256,IVF{twice},PQ32x4fsr",
    "PCAR384,IVF{lists},PQ48x4fsr",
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
    def __init__(self, kind, faces, dimension, real):
        self.faces, self.generator = faces, KINDS[kind](dimension)
        self.real = np.empty((0, dimension), np.float32)
        blocks = range(0, faces // BLOCK, max(1, faces // BLOCK // 10))
        self.mated = np.vstack([self.generator.mated_probes(MATED // len(blocks), block=at)[1] for at in blocks])
        if real:
            view = View.latest(open_gallery(Settings.load(gallery=real)))
            rows = pa.concat_tables(view.searchable(view.stretches(), ["identity", "embedding"]))
            rows = rows.filter(rows["identity"].is_valid())
            _, firsts, counts = np.unique(rows["identity"].to_pylist(), return_index=True, return_counts=True)
            vectors = vectors_of(rows, view.snapshot.recipe.dimension)
            rotation, _ = np.linalg.qr(np.random.default_rng(0).standard_normal((dimension, vectors.shape[1])))
            vectors = vectors @ rotation.T.astype(np.float32)
            self.mated, self.real = vectors[firsts[counts > 1]], np.delete(vectors, firsts[counts > 1], axis=0)
        self.strangers = self.generator.strangers(len(self.mated))
        self.queries = np.random.default_rng(0).permutation(np.vstack([self.mated, self.strangers]))

    def blocks(self):
        """Vectors, with their row numbers."""
        for number in range(self.faces // BLOCK):
            vectors = self.generator.block(number)[1]
            if number == 0:
                vectors[: len(self.real)] = self.real
            yield vectors, np.arange(number * BLOCK, (number + 1) * BLOCK)


def store(job, vectors, rows):
    photos = list(map(str, rows.tolist()))
    import_rows(
        job,
        pa.table({"photo": photos, "identity": pa.nulls(len(rows), pa.string()), "embedding": list_column(vectors)}),
    )
    compact(job)


def prepare(folder, data):
    """Fill the gallery and find the exact answers, in one pass over the data. Then have it grouped."""
    if not (folder / "truth.npz").exists():
        shutil.rmtree(folder / "gallery", ignore_errors=True)
        objects = open_objects(str(folder / "gallery"))
        Log(objects).create(Recipe(dimension=data.queries.shape[1]))
        with Job(objects) as job:
            stored = (store(job, *block) or block for block in data.blocks())
            np.savez(folder / "truth.npz", **exact(data.mated, stored, ALL_MATCHES)._asdict())
        print(f"grouping, with both builds: {facedex('group', '--gallery', folder / 'gallery')}", flush=True)
    return Ranking(**np.load(folder / "truth.npz"))


def rows_found(searcher, queries, k):
    found = searcher.nearest(queries, k)
    return np.array(found.faces["photo"].to_pylist(), int)[found.ranking.rows]


def measure_facedex(folder, data, truth, build):
    gallery = str(folder / "gallery")
    if build:
        summary, _, peak = measured("reindex", "--gallery", gallery, "--full")
        print(f"full build: {summary}, peak {peak / 1e9:.2f} GB", flush=True)
    searcher = Searcher(View.latest(open_gallery(Settings.load(gallery=gallery))))
    release, threshold = searcher.release, searcher.matcher.threshold(FPIR, data.faces).threshold

    def match_recall(k):
        is_found = (truth.rows[:, :k, None] == rows_found(searcher, data.mated, k)[:, None]).any(axis=2)
        return is_found[truth.scores[:, :k] >= threshold].mean()

    agreement = np.mean(rows_found(searcher, data.mated, K)[:, 0] == truth.rows[:, 0])
    seconds = timed(searcher.nearest, data.queries, K, rounds=3)[1]
    with_hits = timed(searcher.search, data.queries, K, FPIR, rounds=3)[1]
    single = np.median([timed(searcher.search, query[None], K, FPIR)[1] for query in data.queries[::20]])
    false = np.mean([result.hits[0].match for result in searcher.search(data.strangers, K, FPIR)])
    stored, rows = next(data.blocks())
    lost = np.sum(rows_found(searcher, stored, 1)[:, 0] != rows)
    print(
        f"facedex: agreement {agreement:.2%}, "
        f"matches {match_recall(K):.2%} and at k = 100 {match_recall(ALL_MATCHES):.2%}, "
        f"{len(data.queries) / seconds:,.0f} queries/s and as hits {len(data.queries) / with_hits:,.0f}, "
        f"one query {single * 1e3:.2f} ms, {lost} of {len(rows):,} faces miss themselves, "
        f"strangers matched {false:.2%} at {threshold}, "
        f"{release.tuning.probes / release.training.lists:.1%} of {release.training.lists} lists, {release.tuning}, "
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


def half_precision(data):
    """What `Refine(SQfp16)` at the end of a factory string holds. All peers share it."""
    index = faiss.index_factory(data.queries.shape[1], "SQfp16", faiss.METRIC_INNER_PRODUCT)
    index.codes.resize(data.faces * index.code_size)  # growing would need the memory twice
    index.codes.resize(0)
    for vectors, _ in data.blocks():
        index.add(vectors)
    return index


def measure_peer(layout, halves, data, truth, wanted, searcher):
    def build():
        codes = faiss.index_factory(halves.d, layout, faiss.METRIC_INNER_PRODUCT)
        sample = np.random.default_rng(0).permutation(data.faces)[: 40 * faiss.extract_index_ivf(codes).nlist]
        codes.train(halves.reconstruct_batch(sample))
        for first in range(0, data.faces, 10 * BLOCK):
            codes.add(halves.reconstruct_n(first, min(10 * BLOCK, data.faces - first)))
        return codes

    def agreeing(probes, asked):
        lists.nprobe = probes
        return index.search(data.mated[asked], K)[1][:, 0] == truth.rows[asked, 0]

    def least_probes():
        """And the agreement at them. A probe that agrees is taken to agree with more lists too, until the end."""
        probes, missed = lists.nlist // 32, np.arange(len(data.mated))
        while (
            len(missed := missed[~agreeing(probes, missed)]) > (1 - wanted) * len(data.mated) and probes < lists.nlist
        ):
            probes = min(lists.nlist, math.ceil(1.04 * probes))
        return probes, agreeing(probes, np.s_[:]).mean()

    codes, build_seconds = timed(build)
    index, lists, best = faiss.IndexRefine(codes, halves), faiss.extract_index_ivf(codes), (False, 0)
    queries = data.queries[: max(2000, 5_000_000_000 // data.faces)]
    for index.k_factor in (2, 5, 12, 30):
        probes, reached = least_probes()
        result = reached >= wanted - 0.001, 1 / timed(index.search, queries, K)[1], probes, index.k_factor, reached
        if result < best and best[0]:
            break
        best = max(best, result) if result[0] else result
    _, _, lists.nprobe, index.k_factor, reached = best
    pairs = [[timed(search, queries, K)[1] for search in (index.search, searcher.nearest)] for _ in range(3)]
    theirs, ours = np.min(pairs, axis=0)
    print(
        f"{layout},Refine(SQfp16): build {build_seconds:.0f} s, "
        f"nprobe {lists.nprobe}, {index.k_factor * K:.0f} refined, "
        f"agreement {reached:.2%}, "
        f"{len(queries) / theirs:,.0f} queries/s; "
        f"facedex beside it {len(queries) / ours:,.0f}, {theirs / ours:.2f}x",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--faces", type=int, default=1_000_000, help=f"a multiple of {BLOCK}")
    parser.add_argument("--kind", choices=KINDS, default="four", help="see synthetic.py")
    parser.add_argument("--dimension", type=int, default=512)
    parser.add_argument("--real")
    parser.add_argument("--peers", nargs="*", help="factory strings, less the Refine; alone, a built-in list")
    parser.add_argument("--no-build", action="store_true", help="search the release that an earlier run left")
    options = parser.parse_args()

    data = Data(options.kind, options.faces, options.dimension, options.real)
    folder = options.folder / f"{options.kind}-{options.faces}x{options.dimension}{'-real' if options.real else ''}"
    truth = prepare(folder, data)
    agreement, searcher = measure_facedex(folder, data, truth, not options.no_build)
    if not options.no_build:
        measure_growth(folder, data)
    if options.peers is not None:
        halves, lists = half_precision(data), 1 << int(np.log2(min(options.faces / 384, 4 * options.faces**0.5)))
        for layout in options.peers or PEERS:
            layout = layout.format(lists=lists, half=lists // 2, twice=2 * lists)
            measure_peer(layout, halves, data, truth, min(agreement, 0.995), searcher)


if __name__ == "__main__":
    main()
