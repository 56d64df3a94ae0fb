"""A thread that takes all the work that is waiting as one batch, so a lone request waits for nothing."""

import asyncio
import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future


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
        try:
            results = self._work([item for item, _ in batch])
        except Exception as error:
            for _, future in batch:
                future.set_exception(error)
        else:
            for (_, future), result in zip(batch, results, strict=True):
                future.set_result(result)
