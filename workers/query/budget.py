"""The memory that requests may hold between them. It is used from the event loop alone."""

from collections.abc import Iterator
from contextlib import contextmanager

from schemas.errors import BusyError, TooLargeError

_SMALL_SHARE = 8  # this part of the budget is kept for the requests that need less than this part of that


class Budget:
    def __init__(self, total: int) -> None:
        self.total, self.used = total, 0

    @contextmanager
    def claim(self) -> Iterator[Claim]:
        claim = Claim(self)
        try:
            yield claim
        finally:
            self.used -= claim.size


class Claim:
    """What one request is estimated to hold."""

    def __init__(self, budget: Budget) -> None:
        self.size, self._budget = 0, budget

    def add(self, size: int) -> None:
        """Raises unless there is room for so many more bytes."""
        budget, needed = self._budget, self.size + size
        reserve = budget.total // _SMALL_SHARE
        room = budget.total - (reserve if needed > reserve // _SMALL_SHARE else 0)
        if needed > room:
            raise TooLargeError(
                f"This request needs about {needed >> 20:,} MiB, and one may take {room >> 20:,}. "
                "Send less at once, or raise FACEDEX_REQUEST_MEMORY."
            )
        if budget.used + size > room:
            raise BusyError("This worker's memory for requests is taken.")
        budget.used += size
        self.size = needed

    @contextmanager
    def briefly(self, size: int) -> Iterator[None]:
        self.add(size)
        try:
            yield
        finally:
            self.size -= size
            self._budget.used -= size
