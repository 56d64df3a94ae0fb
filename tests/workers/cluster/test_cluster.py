"""A Ray cluster of several nodes, joined by RAY_ADDRESS."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from benchmarks.synthetic import Faces
from index import gpus
from schemas.errors import ClusterError, GpuError
from schemas.options import Device
from schemas.settings import Settings
from tests import servers
from tests.command import refusal, result
from tests.galleries import add, build, create, random_vectors, view_of
from tests.photos import folder_of_people
from workers.cluster.mapping import cluster_map
from workers.cluster.placement import gpu_shares, own_device, places_for
from workers.cluster.pool import ActorPool
from workers.cluster.runtime import connected, end_this_actor, private_head
from workers.ingest.actors import RayActors
from workers.ingest.batches import Backlog
from workers.service.session import open_searcher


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


def test_a_pool_works_with_the_actors_that_there_is_room_for(cluster):
    with connected(), ActorPool(lambda: "text", [{"num_cpus": 1}] * 3) as pool:
        assert [pool.call("upper", timeout=60) for _ in range(4)] == ["TEXT"] * 4


def test_a_shared_argument_travels_once(cluster):
    def worker():
        seen = []
        return SimpleNamespace(look=lambda value: seen.append(value) or (len(value), len(set(map(id, seen)))))

    with connected(), ActorPool(worker, [{"num_cpus": 1}]) as pool:
        large, small = pool.share(list(range(100_000))), pool.share([1, 2])
        answers = [pool.call("look", each, timeout=60) for each in (large, large, large, small, small)]
        assert answers == [(100_000, 1)] * 3 + [(2, 2)] * 2
        assert len(ray.cloudpickle.dumps(large)) < 2000


def test_a_task_that_always_kills_its_worker_is_a_clear_error(cluster):
    with cluster_map(least_tasks=1) as run, pytest.raises(ClusterError, match="died each time"):
        run(os._exit, [1])


def test_tasks_that_together_need_more_memory_than_a_node_has_take_turns():
    def span(_):
        started = time.time()
        time.sleep(2)
        return started, time.time()

    with cluster_map(least_tasks=1) as run:
        run(span, range(2))  # so that two workers are waiting
        first, second = sorted(run(span, [SimpleNamespace(working_memory=1 << 50)] * 2))
    assert first[1] <= second[0]


def test_grouping_searches_on_the_cluster(cluster, gallery, monkeypatch):
    monkeypatch.setattr("workers.cluster.mapping._WORTH_ACTORS", 1)
    monkeypatch.setattr("index.search.searcher.ShardSet", None)  # so that this process cannot search
    add(objects := create(gallery, 256), Faces(256).block(0, 400)[1])
    build(objects)
    summary = result("group")
    assert (summary["faces_grouped"], summary["people"]) == (400, pytest.approx(100, abs=4))


def test_an_index_too_large_for_this_machine_is_refused_without_a_cluster(gallery):
    objects = create(gallery)
    add(objects, random_vectors(100))
    build(objects)
    with pytest.raises(ClusterError, match="RAY_ADDRESS"):
        open_searcher(ExitStack(), view_of(objects), Settings.load(search_memory=100))


def test_a_source_that_only_the_driver_can_see_is_a_clear_error(cluster, tmp_path, monkeypatch):
    def unmounted(*arguments, real=Backlog):
        photos.rename(tmp_path / "elsewhere")  # it has been listed, and the workers will not find it
        return real(*arguments)

    photos = folder_of_people(tmp_path / "photos", 1, 1)
    monkeypatch.setattr("flows.ingest.Backlog", unmounted)
    assert "worker cannot see" in refusal("ingest", photos, "--model", "dlib")


def test_a_pool_goes_on_without_an_actor_that_finds_no_gpu_memory(cluster, tmp_path):
    def worker():
        try:
            (tmp_path / "the only room").touch(exist_ok=False)
        except FileExistsError:
            raise GpuError("too little free memory") from None
        return "text"

    with connected():
        with ActorPool(worker, [{"num_cpus": 0}] * 2) as pool:
            servers.wait_until(lambda: pool._left_out)
            assert [pool.call("upper", timeout=60) for _ in range(4)] == ["TEXT"] * 4
        with ActorPool(worker, [{"num_cpus": 0}] * 2) as pool, pytest.raises(GpuError):
            pool.call("upper", timeout=60)


@pytest.mark.parametrize(
    ("cores", "gibibytes", "shares"),
    [(16, [80], [0.062] * 16), (4, [80], [0.25] * 4), (16, [8], [0.5] * 2), (16, [2], [1]), (32, [24, 12], [0.25] * 8)],
)
def test_a_gpu_is_shared_by_as_many_actors_as_cores_and_its_memory_allow(monkeypatch, cores, gibibytes, shares):
    cards = [gpus.Gpu(number, size << 30, 9) for number, size in enumerate(gibibytes)]
    monkeypatch.setattr("workers.cluster.runtime.nodes", lambda: {"node": {"CPU": cores, "GPU": len(cards)}})
    monkeypatch.setattr("workers.cluster.placement._cards_of", lambda nodes: [cards])
    assert [place["num_gpus"] for place in gpu_shares(Settings.load())["node"]] == shares


@pytest.mark.slow
class TestWithALogicalGpu:
    """Ray counts a GPU that no driver knows, as it does on Apple Silicon or with an AMD card."""

    @pytest.fixture
    def add_gpu_node(self, cluster):
        added = []
        yield lambda: added.append(cluster[0].add_node(num_cpus=2, num_gpus=1, env_vars={"CUDA_VISIBLE_DEVICES": "99"}))
        for node in added:
            cluster[0].remove_node(node)

    def test_actors_share_it_and_take_their_device_from_ray(self, add_gpu_node):
        def devices(**flags):
            places = places_for(Settings.load(**flags), 9999, "model")
            with ActorPool(lambda: SimpleNamespace(device=own_device), places[:1]) as pool:
                return [(place.get("num_gpus"), pool.call("device", Device.CUDA, timeout=60)) for place in places]

        with connected(), ThreadPoolExecutor(1) as threads:
            with pytest.raises(ClusterError, match="No GPU joined"):
                places_for(Settings.load(device="cuda", gpu_wait="0.5s"), 99, "model")
            waiting = threads.submit(devices, device="cuda")
            add_gpu_node()
            assert waiting.result() == devices() == [(0.5, "cuda")] * 2
            assert set(devices(device="cpu")) == {(None, "cpu")}

    def test_auto_ingests_on_the_cpu_and_says_why_and_cuda_is_an_error(self, add_gpu_node, tmp_path):
        add_gpu_node()
        photos = folder_of_people(tmp_path / "photos", 2, 1)
        assert "Cannot use CUDA: no NVIDIA GPU" in refusal("ingest", photos, "--model", "dlib", "--device", "cuda")
        summary = result("ingest", photos)
        assert summary["faces_accepted"] == 2
        assert "no NVIDIA GPU" in summary["gpu_unused"]

    def test_only_mapped_tasks_that_reserve_it_may_use_it(self, add_gpu_node):
        def task(_):
            return len(ray.get_gpu_ids()), gpus._withheld.get()

        add_gpu_node()
        for networks, seen in (
            (Settings.load(), (1, False)),
            (Settings.load(device="cpu"), (0, True)),
            (None, (0, True)),
        ):
            with cluster_map(1, networks) as run:
                assert run(task, range(5)) == [seen] * 5

    def test_a_long_ingest_asks_for_more_and_uses_a_node_that_then_joins(self, add_gpu_node):
        add_gpu_node()
        settings = Settings.load(actors=4)
        with connected(), ActorPool(lambda: SimpleNamespace(pid=os.getpid), places_for(settings, 1e9, "model")) as pool:
            actors = RayActors(pool, settings)
            assert [actors.count_for(photos) for photos in (1000, 60_000, 10**7)] == [2, 3, 4]
            add_gpu_node()
            seen = set()
            servers.wait_until(lambda: seen.add(pool.call("pid", timeout=60)) or len(seen) == 4)


def test_an_idle_actor_ends_itself_with_no_report_of_a_crash(cluster, caplog):
    @ray.remote(num_cpus=0)
    class Idle:
        def end(self, how):
            threading.Timer(0.2, how).start()
            return os.getpid()

    def end(how):
        actor = Idle.remote()
        process = ray.get(actor.end.remote(how))
        servers.wait_until(lambda: not psutil.pid_exists(process))

    with connected():
        end(end_this_actor)
        time.sleep(2)
        assert "A worker died" not in caplog.text
        end(partial(os._exit, 0))  # which shows that such a report would have been seen
        servers.wait_until(lambda: "A worker died" in caplog.text)
