"""Progress on standard error: a bar in a terminal, and a line now and then anywhere else."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

_SECONDS_BETWEEN_LINES = 10
_PACE_SECONDS = 1800  # the estimate goes by the pace within so long, since one part of the work may take minutes

logger = logging.getLogger(__name__)


@contextmanager
def progress(unit: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function that counts finished work."""
    columns = (unit, BarColumn(), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(
        *columns,
        console=Console(stderr=True),
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=_PACE_SECONDS,
        get_time=time.monotonic,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task(unit, total=total)
    last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and not bar.finished and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            done, seconds = bar.tasks[0].completed, bar.tasks[0].time_remaining
            left = f", about {timedelta(seconds=seconds)} left" if seconds else ""
            logger.info("%s of %s %s%s", f"{done:,.0f}", f"{total:,}", unit, left)

    with bar:
        yield advance
