"""Threads that take all the work that is waiting as one batch, so a lone request waits for nothing."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress

_GIVING_WAY, _LATELY = 0.02, 2  # seconds


class Lane[Item, Result]:
    """`work` gives one result for each item, in order."""

    def __init__(self, work: Callable[[list[Item]], Sequence[Result]], most: int) -> None:
        self._work, self._most = work, most
        self._waiting: queue.SimpleQueue[tuple[Item, Future[Result]]] = queue.SimpleQueue()
        threading.Thread(target=self._run, daemon=True).start()

    async def __call__(self, item: Item) -> Result:
        future: Future[Result] = Future()
        self._waiting.put((item, future))
        return await asyncio.wrap_future(future)

    def _run(self) -> None:
        while True:
            self._one_batch()

    def _one_batch(self) -> None:
        batch = [self._waiting.get()]
        while len(batch) < self._most and not self._waiting.empty():
            batch.append(self._waiting.get())
        batch = [(item, future) for item, future in batch if future.set_running_or_notify_cancel()]
        if not batch:
            return
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)


class Traffic:
    """Lets long work give way to quick requests. It is used from the event loop alone."""

    def __init__(self) -> None:
        self._running, self._last = 0, -math.inf
        self._quiet = asyncio.Event()

    @contextmanager
    def quick(self) -> Iterator[None]:
        self._running += 1
        self._quiet.clear()
        try:
            yield
        finally:
            self._running, self._last = self._running - 1, time.monotonic()
            if not self._running:
                self._quiet.set()

    async def give_way(self) -> bool:
        """Wait briefly for the quick requests that are running. Says whether there have been any of late."""
        if self._running:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._quiet.wait(), _GIVING_WAY)
        return bool(self._running) or time.monotonic() - self._last < _LATELY
