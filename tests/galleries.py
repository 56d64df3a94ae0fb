"""Galleries of plain vectors."""

import io

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from index.build.release import build_release
from index.gallery.importing import import_rows
from index.log.commits import Log
from index.objects.opening import open_gallery
from index.search.searcher import Searcher
from index.tables.job import Job
from index.tables.keys import keys_of
from index.tables.parquet import list_column
from index.tables.segments import Edit, write_segment
from index.tables.view import View
from schemas.log import Recipe
from schemas.settings import Settings

NAME = "Zoë Quist"  # of a person who is erased


def random_vectors(count, dimension=8, seed=0):
    vectors = np.random.default_rng(seed).standard_normal((count, dimension), np.float32)
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def rows_of(vectors, first=0, identities=None, folder="/photos"):
    photos = [f"{folder}/{first + row}.jpg" for row in range(len(vectors))]
    names = pa.array([None] * len(photos) if identities is None else map(str, identities), pa.string())
    return pa.table({"photo": photos, "identity": names, "embedding": list_column(vectors)})


def vector_file(path, vectors, **options):
    pq.write_table(rows_of(vectors, **options), path)
    return path


def create(uri, dimension=8):
    objects = open_gallery(Settings.load(gallery=uri))
    Log(objects).create(Recipe(dimension=dimension))
    return objects


def add(objects, vectors, **options):
    with Job(objects) as job:
        import_rows(job, rows_of(vectors, **options))


def removal(job, photos):
    edit = Edit(removed={table: job.view.lookup(table, keys_of(photos)) for table in ("photos", "faces")})
    return write_segment(job.objects, job.id, edit)


def remove(objects, photos):
    with Job(objects) as job:
        assert job.commit([removal(job, photos)]) == [True]


def build(objects, run=map, **options):
    with Job(objects) as job:
        return build_release(job, run, **options)


def view_of(objects):
    return View.latest(open_gallery(Settings.load(gallery=objects.uri)))


def searcher(objects):
    return Searcher(view_of(objects))


def live(objects, table="faces", column="photo"):
    return sorted(value for rows in view_of(objects).scan(table, [column]) for value in rows[column].to_pylist())


def traces(files, vectors):
    """The files that, decoded, hold NAME or any of the vectors."""
    needles = [NAME.encode(), *(np.asarray(v, kind)[:6].tobytes() for v in vectors for kind in ("<f4", "<f2"))]

    def decoded(data):
        if not data.startswith(b"PAR1"):
            return data
        arrays = (chunk for column in pq.read_table(io.BytesIO(data)).columns for chunk in column.chunks)
        return b"".join(buffer.to_pybytes() for array in arrays for buffer in array.buffers() if buffer)

    return [
        key for key, data in files.items() if any(needle in f"{key}".encode() + decoded(data) for needle in needles)
    ]
