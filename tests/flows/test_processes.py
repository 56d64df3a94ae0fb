"""Whole commands in processes of their own, each with its own Ray."""

import os
import re
import shutil
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from index.log.commits import Log
from index.objects.opening import open_objects
from tests import servers
from tests.command import FACEDEX, refusal, result, result_of_process, start
from tests.galleries import create, live
from tests.photos import encoded, folder_of_people, portrait
from tests.servers import is_loopback


@pytest.mark.usefixtures("dlib")
def test_a_default_run_listens_on_and_connects_to_loopback_only(tmp_path, monkeypatch):
    """The run starts without the switches that this test process has set, so it has to set them itself."""
    from schemas.privacy import OPT_OUTS

    for name in (*OPT_OUTS, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "RAY_AUTH_TOKEN", "CI"):
        monkeypatch.delenv(name, raising=False)
    # Polling sees every listener; strace, where there is one, also sees the briefest connection.
    trace = tmp_path / "trace"
    tracer = (
        ["strace", "-f", "--seccomp-bpf", "-e", "trace=connect,bind", "-o", trace] if shutil.which("strace") else []
    )
    listening, peers = set(), set()
    with start(*tracer, FACEDEX, "ingest", folder_of_people(tmp_path / "photos", 10, 5), "--model", "dlib") as process:
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (parent := psutil.Process(process.pid), *parent.children(recursive=True)):
                    for socket in member.net_connections():
                        listening |= {socket.laddr.ip} if socket.status == "LISTEN" else set()
                        peers |= {socket.raddr.ip} if socket.raddr else set()
            with suppress(Exception):
                process.wait(0.1)
        assert process.returncode == 0, process.stderr.read()
    if tracer:
        peers |= set(re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', trace.read_text()))
    assert listening
    assert peers
    assert [address for address in listening | peers if not is_loopback(address)] == []


@pytest.mark.parametrize("people", [1, 10], ids=["child", "ray"])
def test_actors_import_nothing_from_the_working_folder(tmp_path, people):
    for name in ("schemas", "index", "workers", "numpy"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('not ours')")
    photos = folder_of_people(tmp_path / "photos", people, 5)
    assert result_of_process(FACEDEX, "ingest", photos, "--model", "dlib")["photos_processed"] == 5 * people


def test_a_few_photos_are_ingested_without_ray_and_without_running_the_callers_script_again(tmp_path):
    folder_of_people(tmp_path / "photos", 2, 1)
    (tmp_path / "script.py").write_text(
        "import sys, facedex\n"
        "print(facedex.Gallery().ingest('photos', model='dlib').faces_accepted, 'ray' in sys.modules)"
    )
    with start(sys.executable, "script.py") as process:
        assert process.communicate(timeout=120)[0] == "2 False\n"


def test_a_killed_ingest_resumes_to_the_faces_of_a_clean_run(tmp_path, gallery):
    photos = folder_of_people(tmp_path / "photos", people=40, photos=5)
    command = [sys.executable, "-m", "flows.ingest", photos, "--model", "dlib", "--labels", "folders"]
    objects = open_objects(gallery)
    with start(*command) as process:
        servers.wait_until(lambda: (snapshot := Log(objects).latest()) and snapshot.faces)
        family = psutil.Process(process.pid).children(recursive=True)
        process.kill()
    for member in family:  # Ray's agents would take a minute to notice
        with suppress(psutil.NoSuchProcess):
            member.kill()
    stored = len(live(objects, "photos"))
    assert 0 < stored < 200

    assert result_of_process(*command)["photos_processed"] == 200 - stored
    result_of_process(*command, "--gallery", "clean")
    assert live(objects, column="face_id") == live(open_objects("clean"), column="face_id")
    assert len(live(objects)) == result("status")["faces"] == 200


@pytest.mark.parametrize("server", ["moto", pytest.param("seaweedfs", marks=pytest.mark.slow)])
def test_source_and_gallery_can_both_be_buckets(server, request, new_bucket, monkeypatch):
    bucket = new_bucket(request.getfixturevalue(server))
    for person in (1, 2):
        open_objects(bucket).put(f"photos/p {person}/a+b%.jpg", encoded(portrait(person)))
    monkeypatch.setenv("FACEDEX_GALLERY", f"{bucket}/gallery")
    assert result("ingest", bucket + "/photos", "--model", "dlib", "--labels", "folders")["faces_accepted"] == 2
    assert result("ingest", bucket)["photos_processed"] == 0
    result("reindex")
    open_objects(bucket).delete("photos/p 1/a+b%.jpg")
    assert result("ingest", bucket + "/photos")["photos_deleted"] == 1
    assert result("cleanup", "--grace", "0s")["shards_rewritten"] == 1
    hit = result("search", f"{bucket}/photos/p 2/a+b%.jpg")["results"][0]["faces"][0]["hits"][0]
    assert (hit["identity"], hit["photo"]) == ("p 2", f"{bucket}/photos/p 2/a+b%.jpg")


@pytest.mark.slow
def test_with_a_prefect_server_runs_tasks_and_summaries_show_there(tmp_path):
    photos = folder_of_people(tmp_path / "photos")
    (photos / "empty.jpg").touch()
    with servers.prefect(tmp_path / "server") as url, servers.prefect_api(url) as api:
        result_of_process(FACEDEX, "ingest", photos, "--model", "dlib", PREFECT_API_URL=url)
        result_of_process(FACEDEX, "reindex", PREFECT_API_URL=url)

        def listed(kind):
            return api.post(f"/{kind}/filter", json={}).json()

        assert [run["state_type"] for run in listed("flow_runs")] == ["COMPLETED"] * 2
        servers.wait_until(
            lambda: {"embed_batch", "fill"} <= {run["name"].rpartition("-")[0] for run in listed("task_runs")}
        )
        (warning,) = servers.wait_until(lambda: [log for log in listed("logs") if log["level"] == 30])
        assert warning["message"].startswith("1 photo(s) could not be read")
        summaries = {artifact["key"]: artifact["data"] for artifact in listed("artifacts")}
    assert '"figure": "faces_accepted", "value": "6"' in summaries["ingest-summary"]
    assert "reindex-summary" in summaries


@pytest.mark.slow
def test_two_galleries_of_one_name_get_deployments_of_their_own(tmp_path):
    from prefect.settings import PREFECT_API_URL, temporary_settings

    from flows.deployments import deployment_name

    with servers.prefect(tmp_path / "server") as url, temporary_settings({PREFECT_API_URL: url}):
        assert deployment_name("/b/gallery") == "gallery"
        with servers.prefect_api(url) as api:
            flow = api.post("/flows/", json={"name": "cleanup"}).json()
            first = {"name": "gallery", "flow_id": flow["id"], "parameters": {"gallery": "/a/gallery"}}
            api.post("/deployments/", json=first)
        names = [deployment_name(f"/{folder}/gallery") for folder in "abbc"]
    assert names[0] == "gallery"
    assert names[1] == names[2]
    assert len(set(names)) == 3


@pytest.mark.parametrize("place", [None, "variable", ".env", "prefect.toml", "pyproject.toml", "home/profiles.toml"])
def test_prefect_is_loaded_only_if_its_settings_may_name_a_server(gallery, place):
    url = f"http://127.0.0.1:{servers.free_port()}/api"
    texts = {
        ".env": f"PREFECT_API_URL={url}",
        "prefect.toml": f"api.url = '{url}'",
        "pyproject.toml": f"tool.prefect.api.url = '{url}'",
        "home/profiles.toml": f"active = 'ours'\nprofiles.ours.PREFECT_API_URL = '{url}'",
    }
    Path("home").mkdir()
    if place in texts:
        Path(place).write_text(texts[place])
    create(gallery)
    environment = {"PREFECT_HOME": str(Path("home").absolute())}
    if place == "variable":
        environment["PREFECT_API_URL"] = url
    code = "import facedex, sys; facedex.Gallery().reindex(); print('prefect' in sys.modules)"
    with start(sys.executable, "-c", code, **environment) as process:
        out, errors = process.communicate()
    assert (out.strip(), f"Cannot reach the Prefect server at {url}" in errors) == (
        ("", True) if place else ("False", False)
    )


def test_a_prefect_server_that_is_down_is_named():
    from prefect.settings import PREFECT_API_URL, temporary_settings

    with temporary_settings({PREFECT_API_URL: f"http://127.0.0.1:{servers.free_port()}/api"}):
        assert "PREFECT_API_URL" in refusal("reindex")


def test_help_loads_no_heavy_library():
    code = "import sys, flows.cli.app; print(*{name.partition('.')[0] for name in sys.modules})"
    with start(sys.executable, "-c", code, PYTHONPATH=os.getcwd()) as process:
        loaded = set(process.communicate()[0].split())
    assert "typer" in loaded
    assert not loaded & {"numpy", "pyarrow", "prefect", "ray", "faiss", "torch", "openvino", "pydantic"}


def test_a_command_that_has_loaded_torchs_compiler_ends_quietly():
    pytest.importorskip("triton")
    with start(sys.executable, "-c", "import triton; from flows.cli.app import main; main()", "--version") as process:
        assert process.communicate(timeout=120)[1] == ""
    assert process.returncode == 0
