"""Real servers on loopback, for the length of a `with` block, and reading their replies."""

import ipaddress
import logging
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

import httpx


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.05)
    return result


@contextmanager
def moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer(ip_address="127.0.0.1", port=0, verbose=False)
    server.start()
    yield "http://{}:{}".format(*server.get_host_and_port())
    server.stop()


@contextmanager
def seaweedfs(folder):
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = "-s3 -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -s3.port.iceberg=0"
    flags += " -master.volumeSizeLimitMB=16 -volume.max=1000"
    command = ["weed", "server", f"-dir={folder}", *flags.split(), *(f"-{name}={port}" for name, port in ports.items())]
    url = f"http://127.0.0.1:{ports['s3.port']}"
    with _process(command, url, AWS_ACCESS_KEY_ID="test", AWS_SECRET_ACCESS_KEY="test"):
        yield url


@contextmanager
def prefect(home):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        "prefect",
        "server",
        "start",
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
        "--no-ui",
    ]
    url = f"http://127.0.0.1:{port}/api"
    with _process(command, f"{url}/health", PREFECT_HOME=str(home), PREFECT_API_URL=url):
        yield url


def prefect_api(url, **options):
    """A client that tries again after a 503, which the server answers whenever its SQLite database is busy."""
    from prefect.client.base import PrefectHttpxSyncClient

    return PrefectHttpxSyncClient(base_url=url, timeout=60, **options)


@contextmanager
def handled_by(handler):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@contextmanager
def _process(command, url, log=subprocess.DEVNULL, **environment):
    def answers():
        assert process.poll() is None, f"{command[0]} has ended"
        try:
            return httpx.get(url, verify=False).status_code < 500
        except httpx.HTTPError:
            return False

    quiet = {"stdout": subprocess.DEVNULL, "stderr": log}
    with subprocess.Popen(command, env={**os.environ, **environment}, **quiet) as process:
        try:
            wait_until(answers)
            yield process
        finally:
            process.kill()


@contextmanager
def query_worker(*flags, **environment):
    """Yields a client and the process. Its log goes to `worker.log`."""
    port = free_port()
    command = [sys.executable, "-m", "flows.cli", "serve", "--port", str(port), *map(str, flags)]
    with (
        open("worker.log", "w") as log,
        _process(command, f"http://127.0.0.1:{port}/readyz", log, **environment) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60) as client,
    ):
        yield client, process


@contextmanager
def chromium():
    """A browser that can reach only this machine."""
    from playwright.sync_api import sync_playwright

    flags = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=flags)


def is_loopback(address):
    address = ipaddress.ip_address(address)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def hits_in(reply, row=0):
    assert reply.status_code == 200, reply.text
    return reply.json()["results"][row]["faces"][0]["hits"]


def problem(reply):
    error = reply.json()["error"]
    assert (set(error), error["request_id"]) == ({"code", "message", "request_id"}, reply.headers["x-request-id"])
    return reply.status_code, error["message"]
