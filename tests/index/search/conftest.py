import numpy as np
import pytest

from benchmarks.synthetic import Faces
from index.objects.blobs import local_blob
from index.search.quantizer import Quantizer
from index.search.shard import OpenShard
from tests.galleries import add, build, create, view_of

SIZE = 60_000
FACES = Faces(128)
VECTORS = np.vstack([FACES.block(0)[1], FACES.block(1, SIZE - 50_000)[1]])
PROBES = FACES.mated_probes(1000)[1]


@pytest.fixture(scope="package")
def indexed(tmp_path_factory):
    objects = create(str(tmp_path_factory.mktemp("indexed")), 128)
    add(objects, VECTORS, identities=np.arange(SIZE) // 4)
    return objects, build(objects, shard_size=30_000)


@pytest.fixture
def first_shard(indexed, cache):
    objects, release = indexed[0], view_of(indexed[0]).snapshot.release
    trained = Quantizer.load(local_blob(objects, release.training.file))
    return OpenShard(objects, release.shards[0], 128), trained
