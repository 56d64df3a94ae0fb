"""Looking at a whole gallery: its status, an export, and the check of its files."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from index.gallery.exporting import export_file, export_folder, is_folder
from index.gallery.status import gallery_status
from index.log.commits import Log
from index.objects.opening import open_gallery, open_objects
from index.sources.labels import identity_name
from index.sources.vanished import vanished_folders
from index.tables.paging import Page
from index.tables.view import View
from schemas.api import Findings
from schemas.errors import GalleryError
from schemas.log import TableName
from schemas.settings import Settings
from schemas.summaries import CheckSummary, ExportSummary, LikelyMerge, Misfit, SamePerson, Status
from workers.cluster.sharing import map_for


def status(settings: Settings) -> Status:
    view = View.latest(open_gallery(settings))
    return gallery_status(view, settings.fpir).model_copy(update={"vanished_sources": vanished_folders(view)})


def export(settings: Settings, table: TableName, target: str, who: str | None) -> ExportSummary:
    with View.held(open_gallery(settings)) as view:
        if not is_folder(target):
            return export_file(view, table, Path(target), who and identity_name(who))
        with map_for(0 if who else view.snapshot.faces) as run:
            return export_folder(view, table, open_objects(target), who and identity_name(who), run)


def check(settings: Settings) -> CheckSummary:
    from index.upkeep.checking import check_gallery  # loads FAISS, which the others here do not need

    objects, faces = open_gallery(settings), 0
    with suppress(GalleryError):  # the check itself reports that
        faces = Log(objects).require().faces
    with ThreadPoolExecutor() as threads, map_for(faces, threads.map) as run:
        return check_gallery(objects, run)


def findings_page(
    findings: tuple[list[LikelyMerge], list[Misfit], list[SamePerson]], limit: int, cursor: str | None
) -> tuple[Findings, list[str]]:
    """A page of the findings, and the faces that it shows."""
    merges, misfits, pairs = findings
    listed: list[SamePerson | Misfit | LikelyMerge] = [*pairs, *misfits, *merges]
    faces = [[each.face_id] if isinstance(each, Misfit) else list(each.faces) for each in listed]
    columns = {
        "kind": pa.array([0] * len(pairs) + [1] * len(misfits) + [2] * len(merges), pa.int64()),
        # The surest first: for a misfit, that is the lowest score.
        "doubt": pa.array(
            [round(1000 * each.score) * (1 if isinstance(each, Misfit) else -1) for each in listed], pa.int64()
        ),
        "faces": pa.array(map("".join, faces), pa.string()),
        "place": pa.array(range(len(listed)), pa.int64()),
    }
    page = Page([(name, "ascending") for name in ("kind", "doubt", "faces")], limit, cursor)
    page.add(pa.table(columns))
    shown = [listed[row["place"]] for row in page.rows]
    found = Findings(
        total=page.total,
        same_person=[each for each in shown if isinstance(each, SamePerson)],
        misfit_faces=[each for each in shown if isinstance(each, Misfit)],
        likely_merges=[each for each in shown if isinstance(each, LikelyMerge)],
        next=page.next,
    )
    return found, [face for row in page.rows for face in faces[row["place"]]]
