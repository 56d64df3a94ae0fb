"""A second process for the work that would hold up every other request: large photos, crowds and long JSON."""

import asyncio
import multiprocessing
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from functools import partial

from schemas.errors import PhotoError, UnavailableError
from schemas.log import Recipe
from schemas.settings import Settings
from workers.query.budget import Claim
from workers.service.session import Session
from workers.vision.pipeline import Faces

_IDLE_SECONDS = 600  # after which the process ends, and gives its networks' memory back
_ABANDONED_SECONDS = 1  # that work may go on for a caller who has left; starting a new process takes longer

_session = Session()  # of the second process


class HeavyWork:
    """Runs one function at a time, at a low priority. The process starts when it is first needed."""

    def __init__(self) -> None:
        self._turn = asyncio.Lock()
        self._pool: ProcessPoolExecutor | None = None
        self._idle: asyncio.TimerHandle | None = None

    async def __call__[Result](self, claim: Claim, memory: int, work: Callable[[], Result]) -> Result:
        """`memory` is claimed only once it is this work's turn."""
        async with self._turn:
            with claim.briefly(memory):
                if self._idle:
                    self._idle.cancel()
                self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _begin)
                try:
                    return await self._outcome(asyncio.wrap_future(self._pool.submit(work)))
                except BrokenProcessPool:
                    self.close()
                    raise UnavailableError("The process for heavy work ended, perhaps for lack of memory.") from None
                finally:
                    self._idle = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self.close)

    def close(self) -> None:
        if self._pool:
            self._pool.kill_workers()
            self._pool = None

    async def _outcome[Result](self, running: asyncio.Future[Result]) -> Result:
        try:
            await asyncio.wait([running])
        except asyncio.CancelledError:
            running.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody will ask
            if not (await asyncio.wait([running], timeout=_ABANDONED_SECONDS))[0]:
                self.close()
            raise
        return running.result()


def reading(recipe: Recipe, settings: Settings, photo: bytes) -> Callable[[], Faces | PhotoError]:
    """The work of finding a photo's faces."""
    return partial(_read, recipe, settings, photo)


def _read(recipe: Recipe, settings: Settings, photo: bytes) -> Faces | PhotoError:
    return _session.reader(recipe, settings).of_bytes([photo])[0]


def _begin() -> None:
    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(0)

    os.nice(10)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the worker finishes its requests first
    threading.Thread(target=end_with_parent, daemon=True).start()
