"""Laying a shard out: each person's faces together, split into looks, with a template for each look."""

import shutil
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from index.build.piles import ROWS_AT_ONCE, Pile, groups_of
from index.search.fetching import keys_of_rows
from index.search.ranking import faces_at
from index.search.shard import Stored, mapped_table, records_of, vectors_in
from index.search.templates import packed_spans, sums_by
from index.search.terms import terms_of
from index.tables.view import View
from schemas.arrays import Floats, Ints, unit

_FACES_AT_ONCE = 1 << 12
_MOST_FACES = 1 << 15  # of one template
# On the scale of centred cosines:
_POOR_FIT = 0.65  # a face that is less like its template may show another look
_MISFIT = 0.4  # a face that is less like its template is its own
_SHARES_A_LOOK = 0.25  # a face that leans this far in the way that another departs from their template
_SPLITS = 4  # rounds, in each of which every look may be split in two


def lay_out(view: View, sources: Sequence[Stored], pile: Pile) -> int:
    """Write the sources' live faces, templates, terms and keys. Returns how many are yet to be grouped."""
    batches = [batch for source in sources for batch in source.faces.to_batches()]
    groups, waiting = groups_of(view, map(pa.table, batches))
    rows = np.flatnonzero(np.concatenate([source.live(view.dead) for source in sources]))
    rows = rows[np.argsort(groups[rows], kind="stable")]
    starts = _starts(groups[rows])
    with pile, tempfile.TemporaryFile(dir=pile.folder) as templates:
        if not len(rows):
            return 0
        centre = vectors_in(_gathered(sources, rows[starts[:_FACES_AT_ONCE]])).mean(axis=0)
        if len(starts) < 100:  # or the centre would be these very people
            centre[:] = 0
        for first, sizes in _blocks(starts, len(rows)):
            block = rows[first : first + sizes.sum()]  # a view, which is put in order below
            records = _gathered(sources, block)
            if len(sizes) < len(block):
                vectors = vectors_in(records)
                looks = _looks(np.repeat(np.arange(len(sizes)), sizes), vectors - centre)
                order, counts = np.argsort(looks, kind="stable"), np.bincount(looks)
                block[:], records, several = block[order], records[order], counts > 1
                means = (sums_by(looks, vectors, len(counts))[several] / counts[several, None]).astype(np.float32)
                firsts = first + np.cumsum(counts) - counts
                templates.write(records_of(packed_spans(firsts[several], counts[several]), means).data)
            pile.add_records(records)
        templates.seek(0)
        shutil.copyfileobj(templates, pile.vectors)
        for at in range(0, len(rows), ROWS_AT_ONCE):
            ascending, places = np.unique(rows[at : at + ROWS_AT_ONCE], return_inverse=True)
            pile.add_rows(faces_at(batches, ascending).take(places))
    faces = mapped_table(view.objects, pile.folder / "rows")
    for name, made_from in ("terms", terms_of), ("keys", keys_of_rows):
        _write_arrow(pile.folder / name, made_from(faces))
    return int(waiting[rows].sum())


def _write_arrow(path: Path, table: pa.Table) -> None:
    with pa.ipc.new_file(str(path), table.schema) as file:
        file.write_table(table)


def _starts(groups: Ints) -> Ints:
    """Where each run of one group starts. A very long run is cut into several."""
    places, is_first = np.arange(len(groups)), np.diff(groups, prepend=-1) != 0
    return np.flatnonzero((places - np.maximum.accumulate(places * is_first)) % _MOST_FACES == 0)


def _blocks(starts: Ints, faces: int) -> Iterator[tuple[int, Ints]]:
    """The first row and the groups' sizes of each block of whole groups."""
    bounds = np.append(starts, faces)
    at = 0
    while at < len(starts):
        stop = min(len(starts), int(np.searchsorted(bounds, bounds[at] + _FACES_AT_ONCE)))
        yield int(bounds[at]), np.diff(bounds[at : stop + 1])
        at = stop


def _gathered(sources: Sequence[Stored], rows: Ints) -> np.ndarray:
    """The records of these rows, which are numbered through all sources."""
    records, first = np.empty(len(rows), sources[0].records.dtype), 0
    for source in sources:
        here = (rows >= first) & (rows < first + source.size)
        records[here] = source.records.take(rows[here] - first)
        first += source.size
    return records


def _looks(groups: Ints, centred: Floats) -> Ints:
    """Number each face's look. A look is split where its worst face departs from it in a way that others share.

    A face that is merely weak stays, since its person's other photos are the best way to it.
    """
    faces, looks = unit(centred), groups.copy()
    rows, tried = np.arange(len(faces)), np.zeros(len(faces), bool)  # `rows` has the looks that may still split
    for _ in range(_SPLITS):
        numbers, own = np.unique(looks[rows], return_inverse=True)
        means = unit(sums_by(own, faces[rows], len(numbers)))
        fits = np.where(tried[rows], 1, np.vecdot(faces[rows], means[own]))
        order = np.lexsort((fits, own))
        worst = order[np.searchsorted(own[order], np.arange(len(numbers)))]
        tried[rows[worst]] = True
        departures = unit(faces[rows[worst]] - fits[worst, None].astype(np.float32) * means)
        in_doubt = (fits[worst] < _POOR_FIT)[own]
        rows, own = rows[in_doubt], own[in_doubt]
        if not len(rows):
            break
        leans = np.vecdot(faces[rows], departures[own]) > _SHARES_A_LOOK
        moves = leans & (np.bincount(own, leans)[own] > 1)
        looks[rows[moves]] = looks.max() + 1 + own[moves]
    numbers, looks = np.unique(looks, return_inverse=True)
    misfits = np.vecdot(faces, unit(sums_by(looks, faces, len(numbers)))[looks]) < _MISFIT
    looks[misfits] = len(numbers) + np.arange(misfits.sum())
    return np.unique(looks, return_inverse=True)[1]
