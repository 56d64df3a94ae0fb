"""Running `facedex`, in this process or in one of its own."""

import io
import json
import os
import subprocess
import sys
import threading
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import pyarrow.parquet as pq

from flows.cli.app import main
from schemas.options import Device
from schemas.settings import Settings

FACEDEX = str(Path(sys.executable).with_name("facedex"))

_workers = {}


class Outcome(NamedTuple):
    status: int
    out: str
    errors: str


def run(*arguments):
    out, errors = io.StringIO(), io.StringIO()
    with mock.patch("sys.argv", ["facedex", *map(str, arguments)]), redirect_stdout(out), redirect_stderr(errors):
        try:
            main()
        except SystemExit as stop:
            return Outcome(stop.code, out.getvalue(), errors.getvalue())


def result(*arguments):
    outcome = run(*arguments, "--json")
    assert outcome.status == 0, outcome.errors
    return json.loads(outcome.out)


def refusal(*arguments, status=1):
    """The message of an expected failure."""
    outcome = run(*arguments, "--json")
    assert (outcome.status, outcome.out) == (status, "")
    assert 1 <= len(outcome.errors[outcome.errors.index("facedex: ") :].splitlines()) <= 2
    return outcome.errors


def start(*command, stderr=subprocess.PIPE, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": stderr, "text": True}
    return subprocess.Popen(list(map(str, command)), env={**os.environ, **environment}, **pipes)


def result_of_process(*command, **environment):
    with start(*command, "--json", **environment) as process:
        out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    assert "Traceback" not in errors
    return json.loads(out)


def exported(*flags):
    result("export", "table.parquet", *flags)
    return sorted(pq.read_table("table.parquet").to_pylist(), key=lambda row: (row["photo"], row.get("box") or []))


def identities():
    """Each face's photo, by its last two parts, and identity."""
    return [("/".join(Path(face["photo"]).parts[-2:]), face["identity"]) for face in exported()]


def hits(photo, *flags):
    return result("search", photo, *flags)["results"][0]["faces"][0]["hits"]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@contextmanager
def in_this_process():
    """Ingests run the actors' code in this process, which saves starting Ray and loading the networks each time."""
    from workers.ingest import actors as photo_actors
    from workers.ingest.worker import PhotoWorker

    turn = threading.Lock()

    @contextmanager
    def here(recipe, settings, *_):
        def call(method, *arguments, timeout):
            with turn:
                return getattr(_workers[recipe.model], method)(*arguments)

        if recipe.model not in _workers:
            _workers[recipe.model] = PhotoWorker(recipe, settings.model, Device.CPU, Settings.load().cache)
        yield photo_actors.PhotoActors(call, settings)

    with mock.patch.object(photo_actors, "photo_actors", here):
        yield
