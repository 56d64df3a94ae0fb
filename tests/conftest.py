import os
import shutil
import subprocess
import uuid
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from hypothesis import settings

import schemas  # noqa: F401  (the telemetry switches, before boto3, Ray or Prefect load)
from schemas.options import Device
from tests import servers
from workers.vision.devices import chosen_device

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=40)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test may reach the developer's own galleries, clusters, servers or credentials."""
    home = tmp_path_factory.mktemp("home")
    for name in list(os.environ):
        if name.startswith(("FACEDEX_", "AWS_", "PREFECT_API", "RAY_ADDRESS")) and name != "FACEDEX_TEST_DATA":
            del os.environ[name]
    os.environ.update(
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{servers.free_port()}",
        AWS_CONFIG_FILE=str(home / "none"),
        AWS_SHARED_CREDENTIALS_FILE=str(home / "none"),
        AWS_DEFAULT_REGION="us-east-1",
        AWS_ACCESS_KEY_ID="test",
        AWS_SECRET_ACCESS_KEY="test",
        FACEDEX_CACHE=str(home / "cache"),
        HF_ENDPOINT=f"http://127.0.0.1:{servers.free_port()}",
        PREFECT_HOME=str(home / "prefect"),
    )


@pytest.fixture(scope="session")
def cache():
    return Path(os.environ["FACEDEX_CACHE"])


@pytest.fixture(scope="session")
def test_data():
    if not os.environ.get("FACEDEX_TEST_DATA"):
        pytest.skip("needs FACEDEX_TEST_DATA")
    return Path(os.environ["FACEDEX_TEST_DATA"])


@pytest.fixture(scope="session")
def moto():
    with servers.moto() as url:
        yield url


@pytest.fixture(scope="session")
def seaweedfs(tmp_path_factory):
    if not shutil.which("weed"):
        pytest.skip("needs SeaweedFS (`weed`) on the PATH")
    with servers.seaweedfs(tmp_path_factory.mktemp("weed")) as url:
        yield url


@pytest.fixture
def new_bucket(monkeypatch):
    def make(endpoint):
        import boto3

        monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint)
        name = f"test-{uuid.uuid4().hex[:12]}"
        boto3.Session().client("s3").create_bucket(Bucket=name)
        return f"s3://{name}"

    return make


@pytest.fixture(params=["folder", "moto", "seaweedfs"])
def place(request, tmp_path, new_bucket):
    """The URI of an empty place, on each back end."""
    if request.param == "folder":
        return str(tmp_path / "place")
    return f"{new_bucket(request.getfixturevalue(request.param))}/some/prefix"


@pytest.fixture
def gallery(tmp_path):
    return str(tmp_path / "gallery")


@pytest.fixture
def mount():
    """Mounts a small empty disk on a folder, in place of the one that it mounted there before."""
    mounted = set()

    def mount_on(folder, size="1m"):
        if folder in mounted:
            subprocess.run(["umount", folder], check=True)
        if subprocess.run(
            ["mount", "-t", "tmpfs", "-o", f"size={size}", "none", folder], capture_output=True
        ).returncode:
            pytest.skip("needs the right to mount")
        mounted.add(folder)

    yield mount_on
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture(scope="session")
def dlib(cache):
    from workers.vision.packs import find_pack
    from workers.vision.pipeline import Pipeline

    return Pipeline(find_pack("dlib"), cache)


@pytest.fixture(scope="session")
def mobilefacenet(test_data, cache):
    from workers.vision.packs import find_pack
    from workers.vision.pipeline import Pipeline

    return Pipeline(find_pack(str(test_data / "models/mobilefacenet")), cache)


@pytest.fixture(params=["dlib", "mobilefacenet"])
def pipeline(request):
    """Each detector: MTCNN, and YuNet where its weights are at hand."""
    return request.getfixturevalue(request.param)


@pytest.fixture(autouse=True)
def default_gallery(gallery, monkeypatch, tmp_path):
    monkeypatch.setenv("FACEDEX_GALLERY", gallery)
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def no_ray():
    from tests.command import in_this_process

    with in_this_process():
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and chosen_device(Device.AUTO) is Device.CPU:
        pytest.skip("needs a GPU")


@pytest.fixture(scope="module")
def local_ray():
    """One Ray for a module's runs, which would otherwise each start their own. Its actors can import the tests."""
    from workers.cluster.runtime import connected

    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[1])), connected():
        yield


@pytest.fixture
def other_pack(tmp_path, dlib):
    """MobileFaceNet where it is at hand, and otherwise dlib's network with a head."""
    from workers.learning.joint_bayes import Head
    from workers.learning.pack_writing import EMBEDDER, add_head, describe

    if data := os.environ.get("FACEDEX_TEST_DATA"):
        return Path(data, "models/mobilefacenet")
    (folder := tmp_path / "pack").mkdir()
    add_head(dlib.embedder.onnx, Head(np.zeros(128), np.eye(128)[:, ::-2]), folder / EMBEDDER)
    describe(folder, "halved", "dlib", None)
    return folder
