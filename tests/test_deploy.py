"""deploy/, as far as it can be run with no container engine, Kubernetes or AWS account."""

import json
import os
import sys
import tempfile
import time
import uuid
from contextlib import ExitStack, suppress
from datetime import UTC, datetime
from fnmatch import fnmatch
from functools import partial
from pathlib import Path

import kubernetes_validate
import psutil
import pytest
import yaml
from moto.moto_server.werkzeug_app import DomainDispatcherApplication as Moto

from flows.deployments import EVENT
from index.objects.opening import open_objects
from tests import servers
from tests.command import result
from tests.galleries import add, create, live, random_vectors
from tests.photos import folder_of_people

DEPLOY = Path(__file__).parents[1] / "deploy"
BIN = Path(sys.executable).parent
KUBERNETES = "1.32"
HOLD_A_NETWORK = """
import fcntl, socket, struct, time
fcntl.ioctl(socket.socket(), 0x8914, struct.pack("16sH22x", b"lo", 1))  # SIOCSIFFLAGS with IFF_UP
open("up", "w")
time.sleep(600)
"""


def manifests(*names):
    return [each for name in names for each in yaml.safe_load_all((DEPLOY / "kubernetes" / name).read_text())]


def test_every_manifest_and_every_ray_pod_fits_the_kubernetes_schema():
    (kustomization,) = manifests("kustomization.yaml")
    plain = [each for each in manifests(*kustomization["resources"]) if each["kind"] != "RayCluster"]
    ray = manifests("ray.yaml")[0]["spec"]
    pods = [group["template"]["spec"] for group in (ray["headGroupSpec"], *ray["workerGroupSpecs"])]
    pods.append(manifests("query-on-ray.yaml")[0]["spec"]["template"]["spec"])
    pods.append({"containers": [{"name": "autoscaler", "env": ray["autoscalerOptions"]["env"]}]})
    for each in plain + [{"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, "spec": pod} for pod in pods]:
        kubernetes_validate.validate(each, KUBERNETES, strict=True)


def test_every_container_that_kuberay_makes_gets_the_token():
    """The init container of a worker is given the worker's `env`, and not its `envFrom`."""
    ray = manifests("ray.yaml")[0]["spec"]
    groups = ray["headGroupSpec"], *ray["workerGroupSpecs"]
    for container in (ray["autoscalerOptions"], *(group["template"]["spec"]["containers"][0] for group in groups)):
        assert "RAY_AUTH_TOKEN" in [variable["name"] for variable in container["env"]]
    assert ray["enableInTreeAutoscaling"]


def test_compose_builds_its_image_once_and_never_pulls_it():
    services = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"].values()
    ours = [("build" in each, each["pull_policy"]) for each in services if each["image"].startswith("facedex")]
    assert sorted(ours) == [(False, "never")] * 5 + [(True, "build")]


def test_the_query_role_allows_all_that_a_worker_writes_and_no_replacing(moto, new_bucket, monkeypatch):
    def allowed(action, key, if_absent):
        return any(
            action in statement["Action"] and (if_absent or "Condition" not in statement)
            for statement in json.loads((DEPLOY / "aws/query-policy.json").read_text())["Statement"]
            if any(fnmatch(f"arn:aws:s3:::example-gallery/{key}", pattern) for pattern in statement["Resource"])
        )

    def noted(self, request, respond, real=Moto.__call__):
        if request["REQUEST_METHOD"] not in ("GET", "HEAD"):
            action, key = f"s3:{request['REQUEST_METHOD'].title()}Object", request["PATH_INFO"].split("/", 2)[2]
            writes.append((action, key, "HTTP_IF_NONE_MATCH" in request))
        return real(self, request, respond)

    uri, writes = f"{new_bucket(moto)}/main", []
    add(create(uri), random_vectors(4), identities="aabb")
    monkeypatch.setattr(Moto, "__call__", noted)
    with servers.query_worker("--gallery", uri) as (client, worker):
        assert client.post("/v1/search/vectors", json={"vectors": random_vectors(1).tolist()}).is_success
        assert client.delete("/v1/identities/a").json()["faces_erased"] == 2
        worker.terminate()
        worker.wait(60)

    assert {key.split("/")[1] for _, key, _ in writes} >= {"audit", "data", "log", "leases"}
    assert [write for write in writes if not allowed(*write)] == []
    kept = [key for _, key, _ in writes if fnmatch(key, "main/[ad]*/*") or fnmatch(key, "main/log/0*.json")]
    assert not any(allowed(action, key, False) for key in kept for action in ("s3:PutObject", "s3:DeleteObject"))


@pytest.fixture
def short_folder():
    """Makes folders whose paths leave room for the names of Ray's sockets."""
    with ExitStack() as stack:
        yield lambda: stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))


@pytest.fixture
def started():
    """Starts a command, which is ended with all of its children after the test."""

    def end(process):
        family = [process, *process.children(recursive=True)] if process.poll() is None else []
        for member in family:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        psutil.wait_procs(family, 10)

    def start(*command, **environment):
        with open("started.log", "a") as log:
            environment = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}"} | environment
            process = psutil.Popen(list(map(str, command)), env=environment, stdout=log, stderr=log)
        stack.callback(end, process)
        return process

    start.end = end
    with ExitStack() as stack:
        yield start


@pytest.mark.slow
def test_joined_fails_and_ends_its_command_when_the_head_is_replaced(short_folder, started, tmp_path):
    """A cluster of several nodes listens on every interface, so this one gets a network that has only loopback."""
    network = started("unshare", "--net", sys.executable, "-c", HOLD_A_NETWORK)
    servers.wait_until(lambda: Path("up").exists() or network.poll() is not None)
    if network.poll() is not None:
        pytest.skip("needs the right to make a network namespace")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    environment = {"HOME": str(tmp_path), "RAY_AUTH_TOKEN": "0" * 32, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    environment["RAY_gcs_rpc_server_reconnect_timeout_s"] = "5"
    inside = partial(started, "nsenter", f"--target={network.pid}", "--net", **environment)
    head = partial(inside, *yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]["ray"]["command"].split())
    joined = partial(
        inside, DEPLOY / "joined", sys.executable, "-c", RAY_ADDRESS="127.0.0.1:6379", RAY_TMPDIR=short_folder()
    )

    first = head(RAY_TMPDIR=short_folder())
    assert joined("raise SystemExit(7)").wait(90) == 7
    driver = joined("import ray, time; ray.init(); ray.shutdown(); open('joined', 'w'); time.sleep(600)")
    servers.wait_until(Path("joined").exists, 90)
    family = driver.children(recursive=True)
    started.end(first)
    second = head(RAY_TMPDIR=short_folder())
    assert driver.wait(90) == 1
    assert second.poll() is None
    assert "lost its Ray cluster" in Path("started.log").read_text()
    servers.wait_until(lambda: not any(each.is_running() and each.status() != "zombie" for each in family))


@pytest.mark.slow
def test_a_prefect_worker_runs_the_deployments_of_prefect_yaml(started, dlib, tmp_path, gallery):
    photos = folder_of_people(tmp_path / "photos", 2, 1)
    with servers.prefect(tmp_path / "server") as url, servers.prefect_api(url) as api:
        environment = {"PREFECT_API_URL": url, "PREFECT_HOME": str(tmp_path / "client"), "FACEDEX_MODEL": "dlib"}
        prefect = partial(started, "prefect", "--no-prompt", **environment, FACEDEX_SOURCE=str(photos))
        api.post("/work_pools/", json={"name": "facedex", "type": "process"})
        assert prefect("deploy", "--prefect-file", DEPLOY / "prefect.yaml", "--all").wait(120) == 0
        prefect("worker", "start", "--pool", "facedex", PREFECT_WORKER_QUERY_SECONDS="1")

        def outcome(flow):
            deployment = api.get(f"/deployments/name/{flow}/facedex").json()["id"]
            ended = {"deployments": {"id": {"any_": [deployment]}}, "flow_runs": {"end_time": {"is_null_": False}}}
            runs = servers.wait_until(lambda: time.sleep(0.5) or api.post("/flow_runs/filter", json=ended).json(), 120)
            assert runs[0]["state_type"] == "COMPLETED", Path("started.log").read_text()

        event = {"id": str(uuid.uuid4()), "event": EVENT, "resource": {"prefect.resource.id": str(photos)}}
        event |= {"occurred": datetime.now(UTC).isoformat(), "payload": {"photos": [str(photos / "p1/1.jpg")]}}
        api.post("/events", json=[event])
        outcome("ingest-events")
        assert live(open_objects(gallery)) == [str(photos / "p1/1.jpg")]
        for flow in ("ingest", "reindex", "cleanup"):
            deployment = api.get(f"/deployments/name/{flow}/facedex").json()["id"]
            api.post(f"/deployments/{deployment}/create_flow_run", json={"state": {"type": "SCHEDULED"}})
            outcome(flow)
    assert [result("status")[name] for name in ("faces", "unindexed_faces")] == [2, 0]
