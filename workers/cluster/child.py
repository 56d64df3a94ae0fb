"""One actor as a plain child process, for a job that would be over before Ray had started.

It is a process, and not a thread, so that a photo which crashes or hangs a decoder takes only the actor down.
"""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

from schemas.errors import ActorLostError, ClusterError

# Without these, glibc returns each photo's buffers to the system, and workers page-fault them in for the next photo.
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}


class ChildActor:
    """A context manager. `call` may be used from many threads, which take turns."""

    def __init__(self, make: Callable[[], Any]) -> None:
        self._make, self._turn, self._stopped = make, threading.Lock(), False
        self._is_ready = False
        self._start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stopped = True
        self._stop()

    def call(self, method: str, *arguments: Any, timeout: float) -> Any:
        with self._turn:
            if not self._is_ready:
                try:
                    self._answer()
                except EOFError, OSError:
                    raise ClusterError("An actor died as it started. Check this machine's memory.") from None
                self._is_ready = True
            try:
                self._pipe.send((method, arguments))
                if self._pipe.poll(timeout):
                    return self._answer()
                fate = f"took over {timeout:.0f} s"
            except EOFError, ConnectionError:
                fate = "died"
            self._stop()
            if not self._stopped:
                self._start()
            raise ActorLostError(f"its worker {fate}")

    def _answer(self) -> Any:
        error, result = self._pipe.recv()
        if error:
            raise error
        return result

    def _start(self) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            # In a session of its own, so that Ctrl-C reaches only the driver. `multiprocessing` would import the
            # caller's script again.
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                env={**KEEP_MEMORY, "OMP_NUM_THREADS": "1", **os.environ},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._pipe, self._is_ready = Connection(ours.detach()), False
        self._pipe.send(self._make)

    def _stop(self) -> None:
        with self._process:
            self._process.kill()


def _serve(pipe: Connection) -> None:
    def end_with_parent() -> None:
        os.read(0, 1)
        os._exit(0)

    threading.Thread(target=end_with_parent, daemon=True).start()
    worker = None
    while True:
        try:
            message = pipe.recv()
        except EOFError:
            os._exit(0)
        try:
            if worker is None:
                worker, result = message(), None
            else:
                method, arguments = message
                result = getattr(worker, method)(*arguments)
            pipe.send((None, result))
        except Exception as error:
            pipe.send((error, None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
