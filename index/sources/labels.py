"""Which identity `--labels` gives to each photo of a source."""

import csv
import io
import os
import posixpath
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from index.text import accent_forms, composed, read_text
from schemas.errors import InputError

MAX_FILE_BYTES = 1 << 30
_HEADER_WITHIN = 20  # lines
_COLUMNS = ("photo", "identity")


class Labels:
    """`spec` is None, `folders`, or the path of a CSV file. `prefix` is the source's."""

    def __init__(self, spec: str | None, prefix: str) -> None:
        self._prefix = prefix
        self._by_folder = spec == "folders"
        self._rows: dict[str, tuple[int, str, str]] = {}  # photo: line, photo as written, identity
        self._matched: set[int] = set()
        if spec and not self._by_folder:
            self._load(Path(spec).expanduser())

    def of(self, key: str) -> str | None:
        """The identity for a photo's path within the source."""
        if self._by_folder:
            folder, slash, _ = key.partition("/")
            return (identity_name(folder) or None) if slash else None
        if self._rows and (row := self._rows.get(composed(self._prefix + key))):
            self._matched.add(row[0])
            return row[2]
        return None

    def unmatched(self) -> list[str]:
        """The rows that named none of the photos asked about."""
        rows = sorted(row for row in set(self._rows.values()) if row[0] not in self._matched)
        return [f"line {line}: {photo}" for line, photo, _ in rows]

    def _load(self, path: Path) -> None:
        real_folder, prefix = cache(os.path.realpath), composed(self._prefix)

        def places(photo: str) -> Iterator[str]:
            if self._prefix.startswith("s3://"):
                yield photo if photo.startswith("s3://") else self._prefix + photo.removeprefix("./")
                return
            for base in (self._prefix, path.absolute().parent.as_posix(), Path.cwd().as_posix()):
                place = posixpath.normpath(posixpath.join(base, os.path.expanduser(photo.replace("\\", "/"))))
                yield place
                folder, name = posixpath.split(place)
                yield posixpath.join(real_folder(folder), name)

        for line, photo, identity in _read_rows(path):
            inside = [place for place in places(photo) if composed(place).startswith(prefix)]
            # Relative to the source, to the CSV file or to the working folder: the first that exists.
            existing = (place for place in inside if any(map(os.path.exists, accent_forms(place))))
            place = next(existing, inside[0] if inside else photo)
            first_line, _, first = self._rows.setdefault(composed(place), (line, photo, identity))
            if first != identity:
                raise InputError(
                    f"{path} labels {photo} as {first!r} on line {first_line} and as {identity!r} on line "
                    f"{line}. A photo takes one label, for its main face."
                )


def identity_name(text: str) -> str:
    """One spelling for names that look the same."""
    return " ".join(composed(text).replace("\0", "").split())


def _read_rows(path: Path) -> Iterator[tuple[int, str, str]]:
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(f"{path} is over {MAX_FILE_BYTES >> 30} GiB. Split it, and ingest once with each part.")
        text = read_text(path)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}. --labels takes `folders` or a CSV file.") from None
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
            cells += [""] * len(header)
            photo, identity = cells[photo_at].strip(), identity_name(cells[identity_at])
            if identity and (photo.lower(), identity.lower()) != _COLUMNS:
                yield reader.line_num, photo, identity
    except csv.Error as error:
        raise InputError(f"Cannot read line {reader.line_num} of {path}: {error}.") from None


def _find_header(path: Path, text: str) -> tuple[str, int, list[str]]:
    """The delimiter, line number and cells of the first line that names both columns."""
    for number, line in enumerate(text[:65536].split("\n")[:_HEADER_WITHIN], 1):
        for delimiter in ",;\t|":
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
            header = [cell.strip().lower() for cell in cells]
            if all(header.count(column) == 1 for column in _COLUMNS):
                return delimiter, number, header
    raise InputError(f"{path} needs a header row with one `photo` column and one `identity` column.")
