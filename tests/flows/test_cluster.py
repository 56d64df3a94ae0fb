"""A Ray cluster of several nodes, joined by RAY_ADDRESS."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import ray
from ray.cluster_utils import Cluster

from benchmarks.synthetic import Faces
from schemas.errors import ClusterError
from schemas.settings import Settings
from tests import servers
from tests.command import result
from tests.galleries import add, build, create, random_vectors, searcher, view_of
from tests.photos import folder_of_people
from workers.cluster.runtime import connected, private_head
from workers.query.opening import open_searcher


@pytest.fixture(scope="module")
def nodes():
    with private_head():
        cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
    try:
        yield cluster, [cluster.add_node(num_cpus=1) for _ in range(2)]
    finally:
        cluster.shutdown()


@pytest.fixture
def cluster(nodes, monkeypatch):
    monkeypatch.setenv("RAY_ADDRESS", nodes[0].address)
    return nodes


def test_ingest_joins_the_cluster_and_leaves_it_running(cluster, tmp_path):
    assert result("ingest", folder_of_people(tmp_path / "photos", 8, 2), "--model", "dlib")["faces_accepted"] == 16
    with connected():
        assert len(ray.nodes()) == 3
        assert len({actor["Address"]["NodeID"] for actor in ray._private.state.actors().values()}) == 2


def test_shards_are_built_and_searched_across_nodes_even_as_one_is_killed(cluster, gallery):
    faces = Faces(128)
    objects = create(gallery, 128)
    add(objects, faces.block(0)[1])
    assert result("reindex", "--shard-size", 12_500)["shards"] == 4
    view, probes = view_of(objects), faces.mated_probes(20)[1]
    expected = searcher(objects).search(probes, 5, 0.01)

    too_small_for_one = Settings.load(search_memory=sum(shard.memory for shard in view.snapshot.release.shards))
    answers = []
    with open_searcher(view, too_small_for_one) as remote, ThreadPoolExecutor(2) as threads:

        def load(until):
            while len(answers) < until:
                answers.append(remote.search(probes, 5, 0.01))

        running = [threads.submit(load, 200) for _ in range(2)]
        servers.wait_until(lambda: answers or running[0].done())
        job = ray.JobID.from_hex(ray.get_runtime_context().get_job_id())
        # Ray spreads actors only as best it can, so the node to kill is one that really has one.
        busy = {actor["Address"]["NodeID"] for actor in ray._private.state.actors(job_id=job).values()}
        cluster[0].remove_node(next(node for node in cluster[1] if node.node_id in busy))
        for each in running:
            each.result()
        answers.append(remote.search(probes, 5, 0.01))
        states = [actor["State"] for actor in ray._private.state.actors(job_id=job).values()]
    assert all(answer == expected for answer in answers)
    assert states.count("ALIVE") == 2 < len(states)


def test_an_index_too_large_for_this_machine_is_refused_without_a_cluster(gallery):
    objects = create(gallery)
    add(objects, random_vectors(100))
    build(objects)
    with (
        pytest.raises(ClusterError, match="RAY_ADDRESS"),
        open_searcher(view_of(objects), Settings.load(search_memory=100)),
    ):
        pass
