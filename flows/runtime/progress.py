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
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )
    task = bar.add_task(unit, total=total)
    started = last_line = time.monotonic()

    def advance(count: int) -> None:
        nonlocal last_line
        bar.advance(task, count)
        if bar.disable and time.monotonic() - last_line > _SECONDS_BETWEEN_LINES:
            last_line = time.monotonic()
            logger.info("%s", progress_line(int(bar.tasks[0].completed), total, unit, last_line - started))

    with bar:
        yield advance


def progress_line(done: int, total: int, unit: str, seconds: float) -> str:
    """How far the work is after so many seconds, and the time that is left at the same pace."""
    left = f", about {timedelta(seconds=round(seconds * (total - done) / done))} left" if 0 < done < total else ""
    return f"{done:,} of {total:,} {unit}{left}"
