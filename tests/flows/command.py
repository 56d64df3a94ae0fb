"""Running `facedex`, in this process or in one of its own."""

import io
import json
import os
import subprocess
import sys
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from flows.cli.app import main

FACEDEX = str(Path(sys.executable).with_name("facedex"))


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


def start(*command, **environment):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(list(map(str, command)), env={**os.environ, **environment}, **pipes)


def result_of_process(*command, **environment):
    with start(*command, "--json", **environment) as process:
        out, errors = process.communicate(timeout=240)
    assert process.returncode == 0, errors
    assert "Traceback" not in errors
    return json.loads(out)
