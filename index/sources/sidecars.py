"""The XMP sidecars of a source's photos: `photo.jpg.xmp`, as digiKam writes them, or Lightroom's `photo.xmp`."""

import posixpath
from collections.abc import Iterable, Sequence

from index.objects.interface import Entry
from index.sources.source import Source


class Sidecars:
    def __init__(self, source: Source, only: Sequence[str] | None) -> None:
        """Lists the source, or with `only` looks beside those photos."""
        entries: Iterable[Entry]
        if only is None:
            entries = (entry for entry in source.files() if entry.key.lower().endswith(".xmp"))
        else:
            stems = [stem for photo in only for stem in _stems(photo)]
            entries = source.look_up([stem + extension for stem in stems for extension in (".xmp", ".XMP")])
        self._by_stem = {entry.key[: -len(".xmp")]: entry for entry in entries}

    def of(self, key: str) -> Entry | None:
        return next((self._by_stem[stem] for stem in _stems(key) if stem in self._by_stem), None)


def _stems(photo: str) -> tuple[str, str]:
    return photo, posixpath.splitext(photo)[0]
