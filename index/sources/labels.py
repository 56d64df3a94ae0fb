"""Which identity `--labels` gives to each photo of a source."""

import csv
import io
import os
import posixpath
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import NamedTuple

from index.text import accent_forms, composed, read_text
from schemas.errors import InputError
from schemas.options import LABEL_WORDS

MAX_FILE_BYTES = 1 << 30
_HEADER_WITHIN = 20  # lines
_COLUMNS = ("photo", "identity")


class _CsvRow(NamedTuple):
    line: int
    photo: str  # as written in the file
    identity: str


class Labels:
    """The identities of a source's photos, from their top-level folders or from a CSV file.

    `spec` is None, `folders`, `embedded`, or the path of the CSV file. `prefix` is the source's prefix. Embedded names
    are found only when a photo is read.
    """

    def __init__(self, spec: str | None, prefix: str) -> None:
        self._prefix = prefix
        self._by_folder = spec == "folders"
        self.embedded = spec == "embedded"
        self._rows: dict[str, _CsvRow] = {}  # by the photo's full path or URI, in NFC
        self._matched: set[int] = set()  # line numbers
        if spec and spec not in LABEL_WORDS:
            self._load(Path(spec).expanduser())

    def of(self, key: str) -> str | None:
        """The identity for a photo's path within the source."""
        if self._by_folder:
            folder, slash, _ = key.partition("/")
            if not slash:
                return None
            return identity_name(folder) or None
        if self._rows and (row := self._rows.get(composed(self._prefix + key))):
            self._matched.add(row.line)
            return row.identity
        return None

    def unmatched(self) -> list[str]:
        """The rows that named none of the photos asked about."""
        rows = sorted(row for row in set(self._rows.values()) if row.line not in self._matched)
        return [f"line {row.line}: {row.photo}" for row in rows]

    def _load(self, path: Path) -> None:
        real_folder = cache(os.path.realpath)
        prefix = composed(self._prefix)

        def places(photo: str) -> Iterator[str]:
            """What a `photo` cell may mean. A path is relative to the source, the CSV file or the working folder."""
            if self._prefix.startswith("s3://"):
                yield photo if photo.startswith("s3://") else self._prefix + photo.removeprefix("./")
                return
            written = os.path.expanduser(photo.replace("\\", "/"))
            for base in (self._prefix, path.absolute().parent.as_posix(), Path.cwd().as_posix()):
                place = posixpath.normpath(posixpath.join(base, written))
                yield place
                folder, name = posixpath.split(place)
                yield posixpath.join(real_folder(folder), name)

        def resolve(photo: str) -> str:
            """Of the places inside the source, the first that exists, or else the first."""
            inside = [place for place in places(photo) if composed(place).startswith(prefix)]
            for place in inside:
                if any(os.path.exists(form) for form in accent_forms(place)):
                    return place
            return inside[0] if inside else photo

        for row in _read_rows(path):
            first = self._rows.setdefault(composed(resolve(row.photo)), row)
            if first.identity != row.identity:
                raise InputError(
                    f"{path} labels {row.photo} as {first.identity!r} on line {first.line} and as {row.identity!r} "
                    f"on line {row.line}. A photo takes one label, for its main face."
                )


def identity_name(text: str) -> str:
    """Normalise accents and white space, so that names that look the same are equal."""
    return " ".join(composed(text).replace("\0", "").split())


def _read_rows(path: Path) -> Iterator[_CsvRow]:
    """The rows below the header that give an identity."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Split it, and ingest once with each part.")
        text = read_text(path)
    except OSError as error:
        raise InputError(
            f"Cannot read {path}: {error.strerror}. --labels takes `folders`, `embedded` or a CSV file."
        ) from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16 text. Save it as 'CSV UTF-8'.") from None

    delimiter, header_line, header = _find_header(path, text)
    photo_at, identity_at = map(header.index, _COLUMNS)
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for cells in reader:
            if reader.line_num <= header_line:
                continue
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(f"it has more cells than the header; put quotes around a value with {delimiter!r}")
            cells += [""] * len(header)  # a short row has empty cells
            photo = cells[photo_at].strip()
            identity = identity_name(cells[identity_at])
            repeats_header = (photo.lower(), identity.lower()) == _COLUMNS
            if identity and not repeats_header:
                yield _CsvRow(reader.line_num, photo, identity)
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from None


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line number and cells of the first line that names both columns."""
    first_lines = text[:65536].split("\n")[:_HEADER_WITHIN]
    for number, line in enumerate(first_lines, 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if all(header.count(column) == 1 for column in _COLUMNS):
                return delimiter, number, header
    raise InputError(f"{path} needs a header row with one `photo` column and one `identity` column.")
