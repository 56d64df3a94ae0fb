"""Three Ray nodes with their own caches, over SeaweedFS. Each job loses a node, and must answer as one process does."""

import os
import signal
import uuid
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path

import boto3
import numpy as np
import psutil
import pyarrow.parquet as pq
import pytest
import ray
from ray.cluster_utils import Cluster

from benchmarks.synthetic import Faces, unit
from index.objects.opening import open_objects
from index.parallel import name_of
from schemas.settings import Settings
from tests import servers
from tests.command import exported, in_this_process, result
from tests.galleries import rows_of, searcher, vector_file, view_of
from tests.people import partition
from tests.photos import folder_of_people
from workers.cluster import mapping, runtime
from workers.ingest import actors

pytestmark = pytest.mark.slow

FACES = Faces(128)
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 500,
    "health_check_failure_threshold": 3,
}


class Nodes:
    """Notes which node runs each task, and kills a node in the middle of a chosen task."""

    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.caches = cluster, folder, {}
        (folder / "notes").mkdir()

    def fill_up(self):
        servers.wait_until(lambda: all(self._raylet(node).status() != "zombie" for node in runtime.nodes()))
        while len(runtime.nodes()) < 3:
            cache = self.folder / f"cache-{len(self.caches)}"
            self.caches[self.cluster.add_node(num_cpus=1, env_vars={"FACEDEX_CACHE": str(cache)}).node_id] = cache

    def kill(self, node):
        self._raylet(node).kill()

    @contextmanager
    def losing_one_in(self, work):
        """Yields the nodes that have run each kind of work, which is filled in at the end."""
        self.fill_up()
        for earlier in (self.folder / "notes").iterdir():
            earlier.unlink()
        (bait := self.folder / f"kill-{work}").touch()
        ran = defaultdict(set)
        yield ran
        assert not bait.exists(), "no node was lost"
        for note in (self.folder / "notes").iterdir():
            name, node = note.name.split("-")
            ran[name].add(node)

    def _raylet(self, node):
        (found,) = (each for each in self.cluster.list_all_nodes() if each.node_id == node)
        return psutil.Process(found.all_processes["raylet"][0].process.pid)


def note(folder, work):
    (folder / "notes" / f"{work}-{ray.get_runtime_context().get_node_id()}").touch()
    with suppress(FileNotFoundError):
        (folder / f"kill-{work}").unlink()
        for process in (int(os.environ["RAY_RAYLET_PID"]), os.getpid()):
            os.kill(process, signal.SIGKILL)


def noted_call(folder, function, task, cores, real=mapping._call):
    note(folder, name_of(function))
    return real(function, task, cores)


def noted_worker(folder, *arguments, real=actors._worker):
    worker = real(*arguments)
    worker.process = lambda *given, process=worker.process: note(folder, "embed") or process(*given)
    return worker


@pytest.fixture(scope="module")
def _nodes(seaweedfs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("nodes")
    with pytest.MonkeyPatch.context() as patch, ExitStack() as stack:
        patch.setenv("AWS_ENDPOINT_URL", seaweedfs)
        patch.setenv("PYTHONPATH", str(Path(__file__).parents[3]))
        head = {"num_cpus": 0, "include_dashboard": False, "_system_config": QUICK_TO_NOTICE}
        with runtime.private_head():
            cluster = Cluster(initialize_head=True, head_node_args=head)
        stack.callback(cluster.shutdown)
        patch.setenv("RAY_ADDRESS", cluster.address)
        patch.setattr(mapping, "_call", lambda *given: noted_call(folder, *given))
        patch.setattr(actors, "_worker", partial(noted_worker, folder))
        patch.setattr(mapping, "_WORTH_ACTORS", 1)
        stack.enter_context(runtime.connected())
        yield Nodes(cluster, folder)


@pytest.fixture
def nodes(_nodes, monkeypatch):
    boto3.Session().client("s3").create_bucket(Bucket=(bucket := uuid.uuid4().hex))
    monkeypatch.setenv("FACEDEX_GALLERY", f"s3://{bucket}/gallery")
    return _nodes


def alone(monkeypatch, *command):
    """The command in this process alone, on a gallery in a folder."""
    with monkeypatch.context() as patch, in_this_process():
        patch.delenv("RAY_ADDRESS")
        patch.setattr(mapping.ClusterMap, "__call__", lambda _, function, tasks: list(map(function, tasks)))
        return result(*command, "--gallery", "alone")


def same_faces():
    ours, theirs = exported(), exported("--gallery", "alone")
    assert [(face["face_id"], face["identity"], face["copy_of"]) for face in ours] == [
        (face["face_id"], face["identity"], face["copy_of"]) for face in theirs
    ]
    vectors = (np.array([face["embedding"] for face in each]) for each in (ours, theirs))
    assert np.vecdot(*vectors).min() > 0.999


def test_each_shard_is_cached_on_one_node_and_nothing_else_is(nodes, monkeypatch):
    nodes.fill_up()
    monkeypatch.setenv("FACEDEX_GROUPING", "off")
    result("import", vector_file(Path("v.parquet"), FACES.block(0)[1]))
    result("reindex", "--shard-size", 9000)
    objects = open_objects(os.environ["FACEDEX_GALLERY"], Settings.load().node_cache)
    release, folder = view_of(objects).snapshot.release, objects.cache_folder().relative_to(Settings.load().cache)
    cached = [
        {path.name for path in (nodes.caches[node] / folder).glob("*") if not path.suffix} for node in runtime.nodes()
    ]
    assert set().union(*cached) <= {blob.sha256 for blob in release.blobs}
    assert [sum(shard.vectors.sha256 in files for shard in release.shards) for files in cached] == [2, 2, 2]


def test_photos_are_ingested_and_migrated(nodes, tmp_path, monkeypatch, other_pack):
    photos = folder_of_people(tmp_path / "photos", 30, 3)
    ingest = "ingest", photos, "--model", "dlib", "--labels", "folders"
    alone(monkeypatch, *ingest)
    with nodes.losing_one_in("embed") as ran:
        assert result(*ingest)["photos_processed"] == 90
    assert len(ran["embed"]) > 1
    same_faces()

    monkeypatch.setattr("flows.migrate._ROWS_A_TASK", 8)
    alone(monkeypatch, "migrate", "--model", other_pack)
    with nodes.losing_one_in("stage") as ran:
        result("migrate", "--model", other_pack)
    assert len(ran["stage"]) == 3
    same_faces()


def test_vectors_are_imported_indexed_grouped_cleaned_exported_and_served(nodes, monkeypatch):
    monkeypatch.setattr("index.gallery.vector_file._ROWS_AT_ONCE", 10_000)
    monkeypatch.setattr("index.people.grouping._MOST_FACES_AT_ONCE", 15_000)
    monkeypatch.setenv("FACEDEX_GROUPING", "off")
    vectors = FACES.block(0)[1]
    vectors = np.vstack([vectors, unit(vectors[:300] + 0.05 * FACES.strangers(300))])
    Path("in").mkdir()
    for first in range(0, len(vectors), 10_000):
        pq.write_table(rows_of(vectors[first : first + 10_000], first), f"in/{first}.parquet")
    steps = {
        "write": ["import", "in"],
        "fill": ["reindex", "--shard-size", 10_000],
        "in_shard": ["group"],
        "of_faces": ["cleanup", "--grace", "0s"],
    }
    for work, command in steps.items():
        expected = alone(monkeypatch, *command)
        with nodes.losing_one_in(work) as ran:
            summary = result(*command)
        assert len(ran[work]) > 1
        for count in ("faces_accepted", "shards", "faces_grouped", "faces_examined"):
            assert summary.get(count) == expected.get(count)
        for count in ("people", "duplicates_folded"):  # shards of other faces, so other approximate neighbours
            assert summary.get(count, 0) == pytest.approx(expected.get(count, 0), rel=0.01)
    objects = open_objects(os.environ["FACEDEX_GALLERY"])
    ours, theirs = partition(objects), partition(open_objects("alone"))
    assert len(ours & theirs) > 0.97 * len(theirs)
    nodes.fill_up()
    assert result("check")["ok"]
    assert result("export", f"{objects.uri}-export")["rows"] == len(vectors)

    view, probes = view_of(objects), FACES.mated_probes(20)[1]
    shards = view.snapshot.release.shards
    expected = [[hit.face_id for hit in face.hits] for face in searcher(objects).search(probes, 5, 0.01)]

    def ask(client):
        reply = client.post("/v1/search/vectors?k=5", json={"vectors": probes.tolist()})
        return [[hit["face_id"] for hit in servers.hits_in(reply, row)] for row in range(len(probes))]

    too_little = str(sum(shard.memory for shard in shards))
    with ExitStack() as stack, ThreadPoolExecutor(2) as threads:
        replicas = [stack.enter_context(servers.query_worker(FACEDEX_SEARCH_MEMORY=too_little))[0] for _ in range(2)]
        assert list(map(ask, replicas)) == [expected] * 2
        names = [each["name"] for each in ray.util.list_named_actors(all_namespaces=True)]
        assert sorted(name.rpartition("-")[2] for name in names) == sorted(runtime.nodes())
        for node in runtime.nodes():
            cached = {path.name for path in nodes.caches[node].rglob("*")}
            assert any(shard.codes.sha256 in cached for shard in shards)
        asking = [threads.submit(lambda client: [ask(client) for _ in range(20)], client) for client in replicas]
        nodes.kill(next(iter(runtime.nodes())))
        assert [answers.result() for answers in asking] == [[expected] * 20] * 2
        assert list(map(ask, replicas)) == [expected] * 2
