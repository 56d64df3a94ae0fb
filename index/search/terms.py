"""A shard's `terms` file, which leads from a name or a path to its rows without a pass over the shard.

It has a `term` and a `row` for each identity, photo and copy, in the order of the terms' bytes.
"""

from bisect import bisect_left

import numpy as np
import pyarrow as pa

from index.search.filters import Filter
from index.tables.keys import among, distinct
from index.text import composed
from schemas.arrays import Ints

_NAME, _PATH = b"n", b"p"  # the first byte of a term
_SCHEMA = pa.schema([("term", pa.large_binary()), ("row", pa.int32())])


def terms_of(faces: pa.Table) -> pa.Table:
    import pyarrow.compute as pc

    parts, first = [], 0
    for batch in faces.to_batches():
        named = pc.indices_nonzero(batch["identity"].is_valid())
        for kind, texts, rows in (
            (_NAME, batch["identity"].drop_null(), named),
            (_PATH, batch["photo"], np.arange(len(batch))),
            (_PATH, batch["copies"].flatten().field("photo"), pc.list_parent_indices(batch["copies"])),
        ):
            if kind == _PATH and not pc.all(pc.string_is_ascii(texts), min_count=0).as_py():
                texts = pc.utf8_normalize(texts, "NFC")
            terms = pc.binary_replace_slice(texts.cast(pa.large_binary()), 0, 0, kind)
            parts.append(pa.table([terms, np.asarray(rows).astype(np.int32) + first], schema=_SCHEMA))
        first += len(batch)
    return pa.concat_tables(parts).combine_chunks().sort_by("term")


def rows_passing(terms: pa.Table, only: Filter) -> Ints:
    """The rows that pass a filter that narrows, in order."""

    def rows_from(first: bytes, stop: bytes) -> Ints:
        start, end = (bisect_left(column, bound, key=lambda term: term.as_py()) for bound in (first, stop))
        rows: Ints = terms["row"][start:end].to_numpy()
        return rows

    column = terms["term"]
    names = [_NAME + name.encode() for name in only.identities]
    paths = [_PATH + composed(prefix).encode() for prefix in only.prefixes]
    named = distinct(*(rows_from(name, name + b"\0") for name in names))
    under = distinct(*(rows_from(path, path + b"\xff") for path in paths))  # no UTF-8 text has this byte
    if names and paths:
        return named[among(named, under)]
    return named if names else under
