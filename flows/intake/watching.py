"""Which files of a folder have changed, as the system reports it."""

import logging
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import watchfiles

from flows.intake.mounts import Mounts
from index.sources.source import Source

_QUIET_SECONDS = 0.25  # a file that changed more recently than this is still being copied
_STEP_MS = 50

logging.getLogger("watchfiles").setLevel(logging.WARNING)
logger = logging.getLogger(__name__)


def changed_photos(source: Source, stopping: threading.Event, relist: Callable[[], None]) -> Iterator[list[str]]:
    """Calls `relist` whenever a watch has begun, and whenever a folder goes: that gives no event for its files."""
    while not stopping.is_set():
        yield from _in_one_watch(source, stopping, relist)


def _in_one_watch(source: Source, stopping: threading.Event, relist: Callable[[], None]) -> Iterator[list[str]]:

    def take_in(top: str) -> list[str]:
        """Files can land in a new folder before it is watched."""
        found: list[str] = []
        for folder, _, names in os.walk(top):
            folders.add(folder)
            found += (os.path.join(folder, name) for name in names if top != source.objects.uri)
        return found

    folders: set[str] = set()
    touched: dict[str, float] = {}
    for changes in _changes(source, stopping):
        if not folders:
            source.check()
            take_in(source.objects.uri)
            relist()
        paths = []
        for change, path in changes:
            if path in folders and not os.path.isdir(path):
                source.check()  # the top one may be gone
                folders.discard(path)
                relist()
            elif not os.path.isdir(path):
                paths.append(path)
            elif path not in folders or change is watchfiles.Change.added:
                paths += take_in(path)
        now = time.monotonic()
        touched.update((path, now) for path in paths if source.may_hold(path))
        if settled := [path for path, when in touched.items() if now - when > _QUIET_SECONDS]:
            for path in settled:
                del touched[path]
            yield settled


def _changes(source: Source, stopping: threading.Event) -> Iterator[set[tuple[watchfiles.Change, str]]]:
    """Yield the changes, if only none, ten times a second. Ends if the folder is remounted or replaced."""
    source.check()
    with Mounts(source.objects.uri) as mounts:
        for changes in watchfiles.watch(
            Path(source.objects.uri),
            watch_filter=None,
            debounce=4 * _STEP_MS,
            step=_STEP_MS,
            rust_timeout=2 * _STEP_MS,
            yield_on_timeout=True,
            stop_event=stopping,
            ignore_permission_denied=True,
        ):
            if mounts.have_changed():
                logger.warning("%s was unmounted, mounted or replaced, so it is watched afresh.", source.objects.uri)
                return
            yield changes
