"""Text as users save and type it: file encodings, the Unicode forms of accents, and misspellings."""

import difflib
import io
import itertools
import json
import unicodedata
from collections.abc import Iterable
from pathlib import Path

_MOST_MIXED = 6  # accented parts of a path whose forms are tried in every combination


def read_text(path: Path) -> str:
    """Read a UTF-8, UTF-16 or UTF-32 file. A legacy code page cannot be detected, and raises UnicodeDecodeError."""
    data = path.read_bytes()
    return io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data)).read()


def composed(text: str) -> str:
    """Normalise to NFC, so that an accent has one spelling. macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


def accent_forms(path: str) -> list[str]:
    """The Unicode forms in which a path may be stored. Each of its parts may have been named on a different system."""

    def forms(text: str) -> list[str]:
        return list(dict.fromkeys([text, composed(text), unicodedata.normalize("NFD", text)]))

    if path.isascii():
        return [path]
    forms_by_part = [forms(part) for part in path.split("/")]
    accented_parts = sum(len(choices) > 1 for choices in forms_by_part)
    if accented_parts > _MOST_MIXED:
        return forms(path)
    return ["/".join(choice) for choice in itertools.product(*forms_by_part)]


def nearest_spellings(typed: str, choices: Iterable[str], skipped: int = 0) -> str:
    """A sentence that offers the nearest of the choices, or "". The first `skipped` characters are not compared."""
    by_form = {choice[skipped:].casefold(): choice for choice in choices}
    form = typed[skipped:].casefold()
    near = difflib.get_close_matches(form, by_form, 3) or sorted(each for each in by_form if form in each)[:3]
    return f"Did you mean {' or '.join(repr(by_form[each]) for each in near)}?" if near else ""
