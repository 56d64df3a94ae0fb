"""Adding the vectors of a Parquet file to a gallery."""

import time
from pathlib import Path

from flows.runtime.housekeeping import Upkeep
from flows.runtime.progress import progress
from index.gallery.importing import PhotoKeys, import_rows
from index.gallery.vector_file import VectorFile
from index.log.commits import Log
from index.objects.opening import open_gallery
from index.tables.job import Job
from schemas.settings import Settings
from schemas.summaries import ImportSummary
from workers.models.gallery_pack import ensure_gallery, model_of
from workers.vision.packs import find_pack


def import_vectors(path: Path, settings: Settings) -> ImportSummary:
    started = time.monotonic()
    file = VectorFile(path)
    objects = open_gallery(settings)
    snapshot = Log(objects).latest()
    dimension = snapshot.recipe.dimension if snapshot else file.dimension
    if snapshot:
        file.require_model(snapshot.recipe.model)
    elif settings.model:
        file.require_model(model_of(find_pack(settings.model)))

    with progress("rows checked", len(file)) as advance:  # all of them first, so that a bad one changes nothing
        for rows in file.parts(dimension):
            advance(len(rows))
    dimension = ensure_gallery(objects, settings, dimension).dimension

    summary = ImportSummary()
    with Job(objects) as job, progress("rows stored", len(file)) as advance:
        upkeep, photo_keys = Upkeep(job, settings), PhotoKeys()
        for rows in file.parts(dimension):
            counts = import_rows(job, rows, photo_keys)
            summary.faces_accepted += counts["added"]
            summary.faces_relabelled += counts["relabelled"]
            summary.faces_erased_before += counts["erased"]
            summary.faces_already_present += len(rows) - counts["added"] - counts["erased"]
            advance(len(rows))
            upkeep.in_mid_run()
        summary.faces_grouped = upkeep.at_end()
    summary.seconds = round(time.monotonic() - started, 2)
    return summary
