"""Adding the vectors of a Parquet file to a gallery."""

import time
from pathlib import Path

from flows.progress import progress
from flows.upkeep import keep_up
from index.store.importing import import_rows
from index.store.job import Job
from index.store.log import Log
from index.store.objects import open_objects
from index.store.vector_file import VectorFile
from schemas.results import ImportSummary
from schemas.settings import Settings
from workers.enrolment import ensure_gallery


def import_vectors(path: Path, settings: Settings) -> ImportSummary:
    started = time.monotonic()
    file = VectorFile(path)
    objects = open_objects(settings.gallery)
    snapshot = Log(objects).latest()
    dimension = snapshot.recipe.dimension if snapshot else file.dimension

    with progress("rows checked", len(file)) as advance:  # all of them first, so that a bad one changes nothing
        for rows in file.parts(dimension):
            advance(len(rows))
    dimension = ensure_gallery(objects, settings, dimension).dimension

    summary = ImportSummary()
    with Job(objects) as job, progress("rows stored", len(file)) as advance:
        for rows in file.parts(dimension):
            counts = import_rows(job, rows)
            summary.faces_accepted += counts["added"]
            summary.faces_relabelled += counts["relabelled"]
            summary.faces_erased_before += counts["erased"]
            summary.faces_already_present += len(rows) - counts["added"] - counts["erased"]
            advance(len(rows))
            keep_up(job, settings.max_tail, finished=False)
        keep_up(job, settings.max_tail, finished=True)
    summary.seconds = round(time.monotonic() - started, 2)
    return summary
