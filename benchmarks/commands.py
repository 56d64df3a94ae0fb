"""Running the `facedex` command from a benchmark."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import suppress

import psutil

FACEDEX = [sys.executable, "-m", "flows.cli"]


def measured(*arguments, driver_only=False, **environment):
    """The command's JSON, its seconds, and the most memory that any of its processes held, mapped files apart."""
    command, started, peak = [*FACEDEX, *map(str, arguments), "--json"], time.perf_counter(), 0
    with (
        tempfile.TemporaryFile() as out,
        subprocess.Popen(command, stdout=out, env=os.environ | environment) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.Error):
                family = [
                    parent := psutil.Process(process.pid),
                    *([] if driver_only else parent.children(recursive=True)),
                ]
                peak = max(peak, *(own_memory(member) for member in family))
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05 if time.perf_counter() - started < 2 else 0.25)
        seconds = time.perf_counter() - started
        assert process.returncode == 0, command
        out.seek(0)
        return json.load(out), seconds, peak


def facedex(*arguments, **environment):
    return measured(*arguments, **environment)[0]


def own_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared
