"""Running the `facedex` command from a benchmark."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from typing import NamedTuple

import psutil

FACEDEX = [sys.executable, "-m", "flows.cli"]


class Run(NamedTuple):
    result: dict
    seconds: float
    processor_seconds: float  # of all its processes
    peak: int
    driver_peak: int


def measured(*arguments, **environment):
    """The command's JSON, its seconds, and the most memory that any of its processes held, mapped files apart."""
    run = watched(*arguments, **environment)
    return run.result, run.seconds, run.peak


def watched(*arguments, **environment):
    command, started = [*FACEDEX, *map(str, arguments), "--json"], time.perf_counter()
    peaks, busy = Counter(), {}
    with (
        tempfile.TemporaryFile() as out,
        subprocess.Popen(command, stdout=out, env=os.environ | environment) as process,
    ):
        while process.poll() is None:
            with suppress(psutil.Error):
                for member in (parent := psutil.Process(process.pid), *parent.children(recursive=True)):
                    peaks[member.pid] = max(peaks[member.pid], own_memory(member))
                    busy[member.pid] = sum(member.cpu_times()[:2])
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.05 if time.perf_counter() - started < 2 else 0.25)
        seconds = time.perf_counter() - started
        assert process.returncode == 0, command
        out.seek(0)
        return Run(json.load(out), seconds, sum(busy.values()), max(peaks.values(), default=0), peaks[process.pid])


def facedex(*arguments, **environment):
    return measured(*arguments, **environment)[0]


def own_memory(process):
    memory = process.memory_info()
    return memory.rss - memory.shared
