"""A small process that outlives `facedex up`, and tidies up after it however it ends, `kill -9` included.

`up` writes a line to its standard input for each process that it has started. When that pipe closes, `up` is gone.
"""

import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Self

import psutil

_STOP_SECONDS = 5


class Janitor:
    """A context manager. The janitor also deletes `folder`."""

    def __init__(self, folder: str) -> None:
        command = [sys.executable, "-P", "-m", __name__, folder]
        self._process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, bufsize=0, start_new_session=True
        )
        self._reported: set[psutil.Process] = set()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._process.communicate()

    def note_descendants(self) -> None:
        """Send the janitor the ids of new descendant processes.

        Call this after starting a process: once its parent is gone, nothing else leads to it.
        """
        assert self._process.stdin
        descendants = set(psutil.Process().children(recursive=True))
        for process in descendants - self._reported:
            with suppress(psutil.Error, BrokenPipeError):
                if process.pid != self._process.pid:
                    self._process.stdin.write(f"{process.pid} {process.create_time()}\n".encode())
        self._reported = descendants


def stop(processes: Iterable[psutil.Process], seconds: float) -> None:
    """Ask these processes to end. Once they have, or the time is up, kill all that is left of their families."""
    family, asked = set(), []
    for process in processes:
        with suppress(psutil.Error):
            family.update([process, *process.children(recursive=True)])
            process.terminate()
            asked.append(process)
    try:
        psutil.wait_procs(asked, seconds)
    finally:
        for member in family:
            with suppress(psutil.Error):
                member.kill()


def _main(folder: str) -> None:
    noted: list[psutil.Process] = []
    for line in sys.stdin:
        pid, started = line.split()
        noted = [process for process in noted if process.is_running()]
        with suppress(psutil.Error):
            if abs((process := psutil.Process(int(pid))).create_time() - float(started)) < 1:  # ids are reused
                noted.append(process)
    stop(noted, _STOP_SECONDS)
    shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    _main(sys.argv[1])
