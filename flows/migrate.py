"""The migrate flow: embed every face with another pack, index them, and switch in one commit."""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from flows.runtime.steps import as_tasks, flow, report
from index.build.release import make_release
from index.matching.calibration import calibrate
from index.objects.blobs import require_whole
from index.objects.opening import open_gallery
from index.parallel import MapFunction, in_parts
from index.sources.photo_files import photo_exists
from index.tables import finished_steps
from index.tables.job import Job
from index.tables.view import Stretch, View, in_tasks
from schemas.errors import InputError
from schemas.log import Change, Commit, Recipe, Release, TableFile
from schemas.options import Device
from schemas.settings import Settings
from schemas.snapshot import Snapshot
from schemas.summaries import MigrateSummary
from schemas.tables import UPLOADED
from workers.cluster.mapping import cluster_map
from workers.models.gallery_pack import model_of, pack_regions
from workers.models.reembedding import Reembedding
from workers.progress import progress
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline

_ROWS_A_TASK, _TASKS_AT_ONCE = 512, 256
_TASKS_ENOUGH = 1024  # to keep a cluster busy
_TASKS_WORTH_A_RAY = 4
_NAMED = 10


@flow
def migrate(model: str, settings: Settings) -> MigrateSummary:
    """Move a gallery to another pack. The old one serves until the new one is whole."""
    started = time.monotonic()
    pack = find_pack(model)
    with Job(open_gallery(settings)) as job, cluster_map(_TASKS_WORTH_A_RAY, networks=settings) as run:
        changed = job.head.fingerprint != pack.fingerprint()
        if changed:
            _refuse(_absent(job.view, run))
            dimension = Pipeline(pack, settings.cache, Device.CPU).embedder.dimension
            _switch(
                job,
                job.head.recipe.model_copy(update={"model": model_of(pack), "dimension": dimension}),
                as_tasks(run),
                settings,
            )
            finished_steps.forget(job.objects, finished_steps.ALL)
    faces = job.head.faces + job.head.copies
    summary = MigrateSummary(
        model=pack.name, faces_embedded=faces if changed else 0, seconds=round(time.monotonic() - started, 2)
    )
    report("migrate-summary", summary)
    return summary


def _switch(job: Job, recipe: Recipe, run: MapFunction, settings: Settings) -> None:
    first = job.view.snapshot
    staged = _staged(job, recipe, 0, run, settings)
    blank = {"recipe": recipe, "release": Release(covers=0, shards=()), "calibration": None}
    switched = first.after([Commit.new(job.id, _replacing(first, staged))])
    view = View(job.objects, switched.model_copy(update=blank))
    release, _ = make_release(view, job.id, run, True, settings.shard_size)
    regions = pack_regions(view.snapshot, settings.model_copy(update={"model": None}))
    derived = {"release": release, "calibration": calibrate(view, job.id, regions)}
    covered = first.next_serial

    def switch(head: Snapshot) -> Change | None:
        if _stretches(head, covered):
            return None
        now = head.recipe.model_copy(update={"model": recipe.model, "dimension": recipe.dimension})
        return job.derived(_replacing(head, staged).model_copy(update={"recipe": now, **derived}))

    while not job.publish(switch):  # faces have been added or relabelled meanwhile; they become the tail
        head = job.head
        staged += _staged(job, recipe, covered, run, settings)
        covered = head.next_serial


def _staged(job: Job, recipe: Recipe, since: int, run: MapFunction, settings: Settings) -> list[TableFile]:
    assert recipe.model
    stage = Reembedding(
        View(job.objects, job.head).for_tasks(), job.id, recipe.model, settings.device, settings.node_cache
    ).stage
    stretches = _stretches(job.head, since)
    list(run(partial(require_whole, job.objects), list({stretch.file for stretch in stretches})))
    outcomes: list[tuple[TableFile | None, list[str]]] = []
    with progress("faces", sum(len(stretch.positions) for stretch in stretches)) as advance:
        for part in in_parts(stretches, _TASKS_AT_ONCE):
            outcomes += run(stage, part)
            advance(sum(len(stretch.positions) for stretch in part))
    _refuse(photo for _, missing in outcomes for photo in missing)
    return [file for file, _ in outcomes if file]


def _stretches(snapshot: Snapshot, since: int) -> list[Stretch]:
    files = [file for file in _with_vectors(snapshot) if file.serials.stop > since]
    step = _rows_a_task(sum(file.rows for file in files))
    return [
        Stretch(file, range(file.rows)[at : at + step], since) for file in files for at in range(0, file.rows, step)
    ]


def _rows_a_task(rows: int) -> int:
    """Each task writes one file, so a large gallery's take whole files.

    This grows in few steps, since a migration can resume only from tasks of the same size.
    """
    step = _ROWS_A_TASK
    while rows >= 8 * step * _TASKS_ENOUGH:
        step *= 8
    return step


def _with_vectors(snapshot: Snapshot) -> list[TableFile]:
    return snapshot.table("faces") + snapshot.table("deleted_faces")


def _replacing(snapshot: Snapshot, staged: list[TableFile]) -> Change:
    return Change(added=tuple(staged), removed=tuple(file.name for file in _with_vectors(snapshot)), rewrites=True)


def _absent(view: View, run: MapFunction) -> Iterator[str]:
    """The missing source photos of accepted faces, found before any embedding starts."""
    tasks = in_tasks(view.stretches())
    for photos in (run if len(tasks) > 1 else map)(partial(_absent_among, view.for_tasks()), tasks):
        yield from photos


def _absent_among(view: View, stretches: list[Stretch]) -> list[str]:
    absent = []
    with ThreadPoolExecutor(16) as threads:
        for rows in view.rows_of(stretches, ["photo", "rejected"]):
            photos = rows["photo"].filter(rows["rejected"].is_null()).unique().to_pylist()
            photos = [photo for photo in photos if not photo.startswith(UPLOADED)]
            absent += [
                photo for photo, there in zip(photos, threads.map(photo_exists, photos), strict=True) if not there
            ]
    return absent


def _refuse(photos: Iterator[str]) -> None:
    if missing := sorted(set(photos)):
        raise InputError(
            f"{len(missing):,} source photo(s) are missing, changed or were never ingested: "
            f"{', '.join(map(repr, missing[:_NAMED]))}{', ...' * (len(missing) > _NAMED)}\n"
            "The gallery is as it was. Put them back, ingest their source again, or erase them; then run this again."
        )
