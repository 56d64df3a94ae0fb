"""Looking at a whole gallery: its status, an export, and the check of its files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from index.gallery.exporting import export_table
from index.gallery.status import gallery_status
from index.objects.opening import open_gallery
from index.sources.labels import identity_name
from index.sources.vanished import vanished_folders
from index.tables.view import View
from schemas.log import TableName
from schemas.settings import Settings
from schemas.summaries import CheckSummary, ExportSummary, Status


def status(settings: Settings) -> Status:
    view = View.latest(open_gallery(settings))
    return gallery_status(view, settings.fpir).model_copy(update={"vanished_sources": vanished_folders(view)})


def export(settings: Settings, table: TableName, file: Path, who: str | None) -> ExportSummary:
    with View.held(open_gallery(settings)) as view:
        return export_table(view, table, file, who and identity_name(who))


def check(settings: Settings) -> CheckSummary:
    from index.upkeep.checking import check_gallery  # loads FAISS, which the others here do not need

    with ThreadPoolExecutor() as threads:
        return check_gallery(open_gallery(settings), threads.map)
