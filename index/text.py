"""Text as users save and type it."""

import io
import itertools
import json
import unicodedata
from pathlib import Path

_MOST_MIXED = 6  # accented parts of a path whose forms are tried in every combination


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32. Raises UnicodeDecodeError for a legacy code page, which only its author can name."""
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def composed(text: str) -> str:
    """One spelling for accents, which macOS stores apart from their letters."""
    return unicodedata.normalize("NFC", text)


def accent_forms(path: str) -> list[str]:
    """The ways in which this path may be stored: each of its parts may have been named on another system."""

    def forms(text: str) -> list[str]:
        return list(dict.fromkeys([text, composed(text), unicodedata.normalize("NFD", text)]))

    if path.isascii():
        return [path]
    parts = list(map(forms, path.split("/")))
    if sum(len(part) > 1 for part in parts) > _MOST_MIXED:
        return forms(path)
    return ["/".join(choice) for choice in itertools.product(*parts)]
