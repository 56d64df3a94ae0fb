"""Reading a list of photo pairs: LFW's `pairs.txt`, or lines of `A B 0|1`."""

import csv
from pathlib import Path
from typing import NamedTuple

from index.text import read_text
from schemas.errors import InputError


class Pair(NamedTuple):
    a: Path
    b: Path
    same: bool


def read_pairs(path: Path, photos: Path) -> tuple[list[Pair], int | None]:
    """The pairs, and the number of equal folds that they come in if the file states one."""
    try:
        lines = read_text(path).split("\n")
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is neither UTF-8 nor UTF-16 text.") from None
    rows = [(number, cells) for number, line in enumerate(lines, 1) if (cells := _cells(line))]
    folds = None
    if rows and len(rows[0][1]) <= 2 and all(cell.isdecimal() for cell in rows[0][1]):
        *counts, each = map(int, rows.pop(0)[1])
        folds = counts[0] if counts else None
        promised = 2 * each * (folds or 1)
        if len(rows) != promised:
            raise InputError(f"The first line of {path} promises {promised} pairs, and {len(rows)} follow.")

    pairs = []
    for number, cells in rows:
        pair = _pair(cells, photos)
        if pair is None:
            raise InputError(f"Line {number} of {path} is not `A B 0|1`, `NAME N N` or `NAME N NAME N`.")
        if absent := [photo for photo in (pair.a, pair.b) if not photo.is_file()]:
            raise InputError(f"Line {number} of {path} names {absent[0]}, which does not exist.")
        pairs.append(pair)
    if len({pair.same for pair in pairs}) < 2:
        raise InputError(f"{path} needs pairs of the same person and pairs of different people.")
    return pairs, folds


def _cells(line: str) -> list[str]:
    if line.lstrip().startswith("#"):
        return []
    delimiter = next((mark for mark in "\t;," if line.count(mark) >= 2), " ")
    cells = next(csv.reader([line.replace("\t", delimiter)], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in cells if cell.strip()]


def _pair(cells: list[str], photos: Path) -> Pair | None:
    def numbered(name: str, number: str) -> Path:
        return photos / name / f"{name}_{int(number):04d}.jpg"

    match cells:
        case [name, first, second] if first.isdecimal() and second.isdecimal():
            return Pair(numbered(name, first), numbered(name, second), True)
        case [name, first, other, second] if first.isdecimal() and second.isdecimal():
            return Pair(numbered(name, first), numbered(other, second), False)
        case [a, b, "0" | "1" as same]:
            return Pair(photos / a.replace("\\", "/"), photos / b.replace("\\", "/"), same == "1")
    return None
