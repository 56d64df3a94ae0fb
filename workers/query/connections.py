"""Deadlines that only a connection can keep: for the head of a request, and for a caller who does not read."""

import asyncio

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STALL_SECONDS = 10


class Connection(HttpToolsProtocol):
    """Drops a caller who takes too long over a request's headers, or over one part of a reply."""

    _for_headers: asyncio.TimerHandle | None = None
    _for_reading: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._for_headers = self._deadline()

    def data_received(self, data: bytes | memoryview) -> None:
        if not self._for_headers and self.cycle.response_complete:
            self._for_headers = self._deadline()  # also for the rest of a body that has been refused
        super().data_received(data)

    def on_headers_complete(self) -> None:
        _cancel(self._for_headers)
        self._for_headers = None
        super().on_headers_complete()

    def pause_writing(self) -> None:
        self._for_reading = self._deadline()
        super().pause_writing()

    def resume_writing(self) -> None:
        _cancel(self._for_reading)
        super().resume_writing()

    def connection_lost(self, exc: Exception | None) -> None:
        _cancel(self._for_headers)
        _cancel(self._for_reading)
        super().connection_lost(exc)

    def _deadline(self) -> asyncio.TimerHandle:
        return self.loop.call_later(STALL_SECONDS, self.transport.abort)


def _cancel(timer: asyncio.TimerHandle | None) -> None:
    if timer:
        timer.cancel()
