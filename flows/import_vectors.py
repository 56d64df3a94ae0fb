"""Adding the vectors of Parquet files to a gallery."""

import time
from collections import Counter
from functools import partial

from flows.runtime.housekeeping import Upkeep
from index.gallery.importing import import_wave, in_waves
from index.gallery.vector_file import Piece, VectorFile, dimension_of, files_at
from index.log.commits import Log
from index.objects.opening import open_gallery
from index.tables import finished_steps
from index.tables.job import Job
from schemas.settings import Settings
from schemas.summaries import ImportSummary
from workers.cluster.sharing import map_for
from workers.models.gallery_pack import ensure_gallery, model_of
from workers.progress import progress
from workers.vision.packs import find_pack


def import_vectors(location: str, settings: Settings) -> ImportSummary:
    started = time.monotonic()
    source, entries = files_at(location)
    first = VectorFile(source, entries[0])
    about_rows = len(first) * sum(entry.size for entry in entries) // entries[0].size
    objects = open_gallery(settings)
    snapshot = Log(objects).latest()
    model = snapshot.recipe.model if snapshot else model_of(find_pack(settings.model)) if settings.model else None

    with map_for(about_rows) as shared:
        # A file that the workers cannot see is read in this process.
        run = shared if all(shared(source.stat, [entries[0].key])) else map
        files = [first, *run(partial(VectorFile, source), entries[1:])]
        dimension = dimension_of(files, location)
        dimension = snapshot.recipe.dimension if snapshot else dimension
        for file in files:
            file.require_model(model)
        waves = in_waves([piece for file in files for piece in file.pieces(dimension)], dimension)
        with progress("rows checked", sum(map(len, files))) as advance:  # first, so that a bad one changes nothing
            for wave in waves:
                advance(sum(run(partial(_check, dimension), wave)))
        ensure_gallery(objects, settings, dimension)

        counts: Counter[str] = Counter()
        with Job(objects) as job:
            upkeep = Upkeep(job, settings)
            with progress("rows stored", sum(map(len, files))) as advance:
                for wave in waves:
                    counts.update(import_wave(job, wave, run, with_receipt=wave is not waves[-1]))
                    advance(sum(piece.rows for piece in wave))
                    if wave is not waves[-1]:
                        upkeep.in_mid_run()
            finished_steps.forget(objects, finished_steps.IMPORTS)
            grouped = upkeep.at_end()
    return ImportSummary(
        faces_accepted=counts["added"],
        faces_relabelled=counts["relabelled"],
        faces_erased_before=counts["erased"],
        faces_already_present=counts["rows"] - counts["added"] - counts["erased"],
        faces_grouped=grouped,
        seconds=round(time.monotonic() - started, 2),
    )


def _check(dimension: int, piece: Piece) -> int:
    """Raise at the piece's first row that cannot be used, or else return its number of rows."""
    for _ in piece.parts(dimension):
        pass
    return piece.rows
