"""The faces that are newer than the release, searched exactly."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Self

import numpy as np
import pyarrow as pa

from index.search.filters import Filter
from index.search.ranking import Neighbours, exact
from index.search.shard import Batch, batches_in
from index.tables.parquet import live_rows
from index.tables.view import View
from schemas.arrays import Floats, Ints, Mask
from schemas.readability import Readability
from schemas.tables import HITS

_BLOCK_FACES = 1 << 15  # so that a change copies little of a long tail


class Tail:
    """Faces and their vectors in memory, in blocks. Immutable: a later tail shares the unchanged blocks."""

    def __init__(self, blocks: Iterable[Batch]) -> None:
        self.blocks: list[Batch] = []
        for faces, vectors in blocks:
            # Absorb the preceding block while it is at most twice this size and the two fit in one block.
            while self.blocks and len(self.blocks[-1][0]) <= min(2 * len(faces), _BLOCK_FACES - len(faces)):
                earlier_faces, earlier_vectors = self.blocks.pop()
                faces = pa.concat_tables([earlier_faces, faces])
                vectors = np.concatenate([earlier_vectors, vectors])
            if len(faces):
                self.blocks.append((faces.combine_chunks(), vectors))

    def __len__(self) -> int:
        return sum(len(faces) for faces, _ in self.blocks)

    def after(self, new: Sequence[Batch], died: Ints) -> Self:
        """A tail with the `new` faces added and the serials in `died` removed."""
        blocks = [*self.blocks, *new]
        return type(self)(_only(block, live_rows(block[0], died)) for block in blocks)

    def search(self, queries: Floats, k: int, only: Filter, readability: Readability) -> Neighbours:
        parts = []
        for block in self.blocks or [(HITS.empty_table(), queries[:0])]:
            faces, vectors = _only(block, only.mask(block[0]))
            ranking = exact(queries, [(vectors, np.arange(len(faces)))], k)
            penalties = partial(_penalties, readability, vectors)
            parts.append(Neighbours.among(ranking.reaching(only.least_score), faces.to_batches(), penalties))
        return Neighbours.merged(parts, k)


def faces_since(view: View, serial: int) -> list[Batch]:
    """The searchable faces from this serial on, with their vectors."""
    return list(batches_in(view, view.stretches(serial)))


def _penalties(readability: Readability, vectors: Floats, rows: Ints) -> Floats:
    return readability.penalties(vectors[rows]) if readability else np.zeros(len(rows), np.float32)


def _only(block: Batch, mask: Mask | None) -> Batch:
    return block if mask is None or mask.all() else (block[0].filter(mask), block[1][mask])
