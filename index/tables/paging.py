"""One page of a sorted list. A cursor holds the last row's place, so rows that come or go shift no other row."""

import base64
import json
from collections.abc import Sequence
from functools import cached_property

import pyarrow as pa
import pyarrow.compute as pc

from index.tables.records import Row
from index.text import composed
from schemas.errors import InputError

BAD_CURSOR = "This cursor is not from this list. Send the `next` of its last page, or none to start."


class Page:
    """Takes the list in parts of any order, and keeps only the rows that may be on the page."""

    def __init__(self, order: Sequence[tuple[str, str]], limit: int | None, cursor: str | None) -> None:
        """`order` has columns of integers or text that no row lacks, and that together tell all rows apart."""
        self.total = 0
        self._order, self._limit, self._parts = list(order), limit, list[pa.Table]()
        try:
            self._last = json.loads(base64.urlsafe_b64decode(f"{cursor}==")) if cursor else None
        except ValueError, RecursionError:
            raise InputError(BAD_CURSOR) from None

    def add(self, rows: pa.Table) -> None:
        self.total += len(rows)
        self._parts.append(rows if self._last is None else self._past_cursor(rows))
        if self._limit is not None:
            rows = pa.concat_tables(self._parts)
            self._parts = [rows.take(pc.select_k_unstable(rows, self._limit + 1, self._order)) if len(rows) else rows]

    @cached_property
    def rows(self) -> list[Row]:
        return (
            list(pa.concat_tables(self._parts).sort_by(self._order)[: self._limit].to_pylist()) if self._parts else []
        )

    @property
    def next(self) -> str | None:
        if not self.rows or sum(map(len, self._parts)) == len(self.rows):
            return None
        place = json.dumps([self.rows[-1][column] for column, _ in self._order])
        return base64.urlsafe_b64encode(place.encode()).decode().rstrip("=")

    def _past_cursor(self, rows: pa.Table) -> pa.Table:
        is_past, is_level = pc.scalar(False), pc.scalar(True)
        try:
            for (column, direction), last in zip(self._order, self._last or (), strict=True):
                field, value = pc.field(column), pa.scalar(last, rows[column].type)
                is_past |= is_level & (field > value if direction == "ascending" else field < value)
                is_level &= field == value
        except ValueError, TypeError, OverflowError:
            raise InputError(BAD_CURSOR) from None
        return rows.filter(is_past)


def containing(rows: pa.Table, column: str, part: str) -> pa.Table:
    """The rows that have this part in a column of names, in either case."""
    return rows.filter(pc.match_substring(rows[column], composed(part), ignore_case=True)) if part else rows
