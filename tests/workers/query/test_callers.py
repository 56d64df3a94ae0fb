"""Callers who stall, never read, hang up or ask for too much must not take the worker from the others."""

import json
import socket
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest

from tests import servers
from tests.galleries import add, create, random_vectors
from tests.servers import problem
from tests.workers.query.test_routes import npy

VECTORS = random_vectors(2000, 32)
ROUTE = "/v1/search/vectors"


@pytest.fixture
def worker(gallery):
    add(create(gallery, 32), VECTORS)
    with (
        servers.query_worker(FACEDEX_MAX_REQUESTS="2", FACEDEX_REQUEST_MEMORY="256MiB") as (client, _),
        ExitStack() as stack,
    ):

        def send(data, length=None, query="", head=None):
            connection = stack.enter_context(socket.create_connection((client.base_url.host, client.base_url.port), 60))
            head = (
                head
                or f"POST {ROUTE}{query} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {length or len(data)}\r\n\r\n"
            )
            connection.sendall(head.encode() + data)
            return connection

        yield client, send
    assert "Traceback" not in Path("worker.log").read_text()


def gauge(client, name):
    lines = client.get("/metrics").text.splitlines()
    return next((float(line.split()[-1]) for line in lines if line.startswith(f"facedex_{name}")), 0)


def search(client, rows=1, k=10):
    return client.post(ROUTE, params={"k": k}, content=npy(VECTORS[:rows]))


def rest_of(connection):
    received = b""
    with suppress(ConnectionError):
        while part := connection.recv(1 << 20):
            received += part
    return received


def test_stalled_senders_lock_nobody_out_and_are_dropped(worker):
    client, send = worker
    small = [send(bytes(100), 1000) for _ in range(256)]
    large = [send(bytes(36 << 20), 128 << 20) for _ in range(2)]
    headless = send(b"", head="POST /v1/search HTTP/1.1\r\nHost: lo")
    servers.wait_until(lambda: gauge(client, "request_memory_bytes") > 216 << 20)
    assert search(client).status_code == 200
    refused = search(client, 2000)
    assert (problem(refused)[0], refused.headers["retry-after"]) == (429, "1")
    assert all(b" 408 " in rest_of(connection) for connection in (*small, *large))
    assert rest_of(headless) == b""
    assert (gauge(client, "request_memory_bytes"), search(client, 2000).status_code) == (0, 200)


def test_replies_that_are_not_read_count_as_requests_until_their_deadline(worker):
    client, send = worker
    deaf = [send(npy(VECTORS[:600]), query="?k=200") for _ in range(2)]
    assert all(b" 200 " in connection.recv(20) for connection in deaf)
    assert problem(search(client))[0] == 429
    servers.wait_until(lambda: search(client).status_code == 200)
    servers.wait_until(lambda: gauge(client, "request_memory_bytes") == 0)
    assert not any(rest_of(connection).endswith(b"]}") for connection in deaf)


def test_work_stops_for_a_caller_who_has_hung_up(worker):
    client, send = worker
    connection = send(npy(VECTORS[:300]), query="?k=1000")
    servers.wait_until(lambda: gauge(client, 'stage_seconds_count{stage="search"}'))
    connection.close()
    servers.wait_until(lambda: gauge(client, "request_memory_bytes") == 0)
    assert gauge(client, 'probes_total{outcome="match"}') < 300
    assert [json.loads(line).get("status") for line in Path("worker.log").read_text().splitlines()][-1] == 499


def test_a_request_that_could_never_fit_is_refused_with_the_setting_to_raise(worker):
    client, _ = worker
    status, message = problem(client.post(ROUTE, params={"k": 1000}, content=npy(np.ones((1000, 32), np.int8))))
    assert (status, "FACEDEX_REQUEST_MEMORY" in message) == (413, True)
