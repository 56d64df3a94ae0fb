"""A repeatable random sample of a gallery's faces."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from index.tables.view import View

_MOST_FILES = 512  # more would add reads, each of a whole row group, and little variety


def sample_faces(view: View, count: int, columns: Sequence[str]) -> Iterator[pa.Table]:
    """About `count` searchable faces, or all if there are fewer.

    Files are sorted by a hash, so the first rows of each file are a random sample.
    """
    stretches = view.stretches()
    share = count / max(1, view.snapshot.faces)
    if share < 1 and len(stretches) > _MOST_FILES:
        wanted = max(_MOST_FILES, int(2 * share * len(stretches)))
        chosen = np.random.default_rng(0).permutation(len(stretches))[:wanted]
        share *= len(stretches) / len(chosen)
        stretches = [stretches[index] for index in sorted(chosen)]
    heads = []
    for stretch in stretches:
        rows = int(np.ceil(share * stretch.file.rows))
        heads.append(stretch._replace(positions=stretch.positions[:rows]))
    return view.searchable(heads, columns)
