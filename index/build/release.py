"""Building a release: fill shards side by side, train once, encode, tune, publish in one commit."""

import logging
import time

from index.build.planning import MOST_DEAD, BuildPlan, Filling, fresh_plan, incremental_plan, starts_afresh
from index.build.steps import Steps, largest
from index.parallel import MapFunction
from index.search.shard import live_counts, verify
from index.search.sizing import is_exact, shard_size_for
from index.tables import finished_steps
from index.tables.job import Job
from index.tables.view import View
from schemas.errors import DamagedIndexError
from schemas.log import Change, Release, Shard
from schemas.snapshot import Snapshot
from schemas.summaries import ReindexSummary

_RETUNE_GROWTH = 1.25
_HURRIED_SHARD = 4_000_000  # faces

logger = logging.getLogger(__name__)


def build_release(
    job: Job,
    run: MapFunction,
    full: bool = False,
    shard_size: int | None = None,
    most_dead: float = MOST_DEAD,
    hurried: bool = False,
) -> ReindexSummary:
    """Index the job's view. Faces that die meanwhile stay dead, since the release holds their serials.

    If another build publishes first, a `full` build still replaces that release. Any other build starts again from
    the winner's release, since the winner may have repaired or purged the very shards that the loser kept.

    A writer may be waiting for a `hurried` build. In a large gallery, that makes small shards and does not train again.
    """
    while True:
        try:
            release, summary = make_release(job.view, job.id, run, full, shard_size, most_dead, hurried)
        except DamagedIndexError as error:
            if full:
                raise
            logger.warning("%s So the whole index is built again from the tables.", str(error).partition(" Run ")[0])
            full, shard_size = True, shard_size or job.view.snapshot.release.shard_size
            continue
        if _published(job, release, full):
            return summary
        job.refresh()


def _published(job: Job, release: Release, full: bool) -> bool:
    """Commit the release, unless it changes nothing. False if it lost to another build and must be made again."""
    base = job.view.snapshot.release
    if release.shards == base.shards:
        return True

    def replace_release(head: Snapshot) -> Change | None:
        if full or head.release == base:
            return job.derived(Change(release=release))
        return None

    if not job.publish(replace_release):
        return False
    finished_steps.forget(job.objects, finished_steps.BUILDS)
    return True


def make_release(
    view: View,
    job: str,
    run: MapFunction,
    full: bool,
    shard_size: int | None,
    most_dead: float = MOST_DEAD,
    hurried: bool = False,
) -> tuple[Release, ReindexSummary]:
    """Plan, fill, train, encode and tune a release for this view. Writes its files, but commits nothing."""
    started = time.monotonic()
    old = view.snapshot.release
    shard_size = shard_size or (None if full else old.shard_size)
    plan = _plan(view, run, full, shard_size, most_dead, hurried)
    steps = Steps(view.for_tasks(), job, coded=not is_exact(view.snapshot.faces))
    filled = [(shard, reused) for shard, reused in _filled(steps, plan, run) if shard]
    new = [shard for shard, _ in filled]

    training = plan.training
    if steps.coded and not training:
        (training,) = run(steps.train, [(largest(new), len(new))])
    if training:
        new = list(run(steps.encode, [(shard, training) for shard in new]))
    shards = [shard for shard in old.shards if shard in plan.kept] + new

    tuning = old.tuning if plan.training and not _has_outlived_tuning(old, shards) else None
    if training and not tuning:
        (tuning,) = run(steps.tune, [(largest(shards), training, sum(shard.faces for shard in shards))])

    release = Release(
        covers=view.snapshot.next_serial, shards=tuple(shards), training=training, tuning=tuning, shard_size=shard_size
    )
    return release, ReindexSummary(
        faces=view.snapshot.faces,
        shards=len(shards),
        shards_built=sum(not reused for _, reused in filled),
        shards_reused=sum(reused for _, reused in filled),
        retrained=bool(training and not plan.training),
        index=release.kind,
        lists=training.lists if training else 0,
        probes=tuning.probes if tuning else 0,
        recall=tuning.recall if tuning else 1.0,
        match_recall=tuning.match_recall if tuning else 1.0,
        seconds=round(time.monotonic() - started, 2),
    )


def _plan(
    view: View, run: MapFunction, full: bool, shard_size: int | None, most_dead: float, hurried: bool
) -> BuildPlan:
    """Choose between building afresh, extending the present release, and keeping an exact release as it is."""
    old = view.snapshot.release
    size = shard_size or shard_size_for(view.snapshot.faces)
    if full or (shard_size != old.shard_size and any(shard.faces > size for shard in old.shards)):
        return fresh_plan(view, size)
    if old.training and hurried and old.faces > _HURRIED_SHARD and all(shard.terms for shard in old.shards):
        whole = [shard.faces for shard in old.shards]
        return incremental_plan(view, old.training, min(size, _HURRIED_SHARD), whole, most_dead)
    if old.training and not starts_afresh(view):
        live = live_counts(view.objects, view.dead, old.shards, run)
        return incremental_plan(view, old.training, size, live, most_dead)
    unchanged = old.faces == view.snapshot.faces and not view.stretches(old.covers)
    if unchanged and not old.training and is_exact(old.faces):
        verify(view.objects, old.blobs)  # an exact release is small
        return BuildPlan(None, list(old.shards), [])
    return fresh_plan(view, size)


def _filled(steps: Steps, plan: BuildPlan, run: MapFunction) -> list[tuple[Shard | None, bool]]:
    """Fill the plan's shards. When several are built afresh, the faces are first dealt out, so no person is split."""
    if plan.training or not steps.coded or len(plan.fillings) < 2:
        return list(run(steps.fill, plan.fillings))
    dealt = list(run(steps.deal, [(filling, len(plan.fillings)) for filling in plan.fillings]))
    fillings = [Filling((), tuple(filter(None, piles)), slot) for slot, piles in enumerate(zip(*dealt, strict=True))]
    filled = list(run(steps.fill, fillings))
    for blob in (blob for filling in fillings for pile in filling.shards for blob in pile.blobs):
        steps.view.objects.delete(blob.name)
    return filled


def _has_outlived_tuning(old: Release, shards: list[Shard]) -> bool:
    """Whether the release has grown by a quarter, or the shard that it was tuned on has been grouped since."""
    grown = not old.tuning or sum(shard.faces for shard in shards) > _RETUNE_GROWTH * old.tuning.faces
    return grown or bool(largest(old.shards).ungrouped and not largest(shards).ungrouped)
