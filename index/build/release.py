"""Building a release: train once, fill shards side by side, tune, publish in one commit."""

import logging
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from index.build.planning import MOST_DEAD, BuildPlan, Filling, fresh_plan, incremental_plan, starts_afresh
from index.build.shard_writing import write_shard
from index.build.tuning import tune
from index.files import file_errors
from index.objects.blobs import scratch_for, store_blob, verified_blob
from index.parallel import MapFunction
from index.search.quantizer import LEAST_SAMPLE, SAMPLE_A_LIST, Quantizer, train
from index.search.shard import OpenShard, batches_in, live_counts, verify
from index.search.sizing import shard_size_for
from index.tables import finished_steps
from index.tables.job import Job
from index.tables.parquet import vectors_of
from index.tables.sampling import sample_faces
from index.tables.segments import file_name
from index.tables.view import View
from schemas.errors import DamagedIndexError
from schemas.log import Change, Release, Shard, Snapshot, Training
from schemas.summaries import ReindexSummary

_RETUNE_GROWTH = 1.25

logger = logging.getLogger(__name__)


def build_release(
    job: Job, run: MapFunction, full: bool = False, shard_size: int | None = None, most_dead: float = MOST_DEAD
) -> ReindexSummary:
    """Index the job's view. Faces that die meanwhile stay dead, since the release holds their serials.

    If another build publishes first, a `full` build still replaces that release. Any other build starts again from
    the winner's release, since the winner may have repaired or purged the very shards that the loser kept.
    """
    while True:
        try:
            release, summary = make_release(job.view, job.id, run, full, shard_size, most_dead)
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
    view: View, job: str, run: MapFunction, full: bool, shard_size: int | None, most_dead: float = MOST_DEAD
) -> tuple[Release, ReindexSummary]:
    """Plan, train, fill and tune a release for this view. Writes its files, but commits nothing."""
    started = time.monotonic()
    old = view.snapshot.release
    shard_size = shard_size or (None if full else old.shard_size)
    steps = _Steps(view, job)
    plan = _plan(steps, run, full, shard_size, most_dead)

    training = plan.training
    if plan.lists and not training:
        (training,) = run(steps.train, [plan.lists])
    filled = list(run(steps.fill, [(filling, training) for filling in plan.fillings]))
    shards = [shard for shard in old.shards if shard in plan.kept] + [shard for shard, _ in filled if shard]

    tuning = old.tuning if plan.training else None
    if training and (not tuning or sum(shard.faces for shard in shards) > _RETUNE_GROWTH * tuning.faces):
        tuning = tune(view, training, shards, run)

    release = Release(
        covers=view.snapshot.next_serial, shards=tuple(shards), training=training, tuning=tuning, shard_size=shard_size
    )
    return release, ReindexSummary(
        faces=view.snapshot.faces,
        shards=len(shards),
        shards_built=sum(1 for shard, reused in filled if shard and not reused),
        shards_reused=sum(reused for _, reused in filled),
        retrained=bool(training and not plan.training),
        index=release.kind,
        lists=plan.lists,
        probes=tuning.probes if tuning else 0,
        recall=tuning.recall if tuning else 1.0,
        seconds=round(time.monotonic() - started, 2),
    )


def _plan(steps: _Steps, run: MapFunction, full: bool, shard_size: int | None, most_dead: float) -> BuildPlan:
    """Choose between building afresh, extending the present release, and keeping an exact release as it is."""
    view, old = steps.view, steps.view.snapshot.release
    size = shard_size or shard_size_for(view.snapshot.faces)
    if full or any(shard.faces > size for shard in old.shards):
        return fresh_plan(view, size)
    if old.training and not starts_afresh(view):
        live = live_counts(view.objects, view.dead, old.shards, run)
        return incremental_plan(view, old.training, size, live, most_dead)
    if not old.training and old.faces == view.snapshot.faces and not view.stretches(old.covers):
        verify(view.objects, old.blobs)  # an exact release is small
        return BuildPlan(0, None, list(old.shards), [])
    return fresh_plan(view, size)


@dataclass(frozen=True)
class _Steps:
    """The work that is shared out. Each step reads its own inputs, and returns only the names of files."""

    view: View
    job: str

    def train(self, lists: int) -> Training | None:
        """Train a quantizer with this many lists, or reuse the training that an unfinished build has left."""

        def sample(count: int) -> Iterator[np.ndarray]:
            return (vectors_of(rows, self._dimension) for rows in sample_faces(self.view, count, ["embedding"]))

        def make() -> Training:
            first = np.concatenate(list(sample(LEAST_SAMPLE)))
            quantizer, spread = train(first, sample(max(LEAST_SAMPLE, SAMPLE_A_LIST * lists)), lists)
            with file_errors("write the index's training"), tempfile.TemporaryDirectory() as folder:
                quantizer.save(path := Path(folder, "training"))
                blob = store_blob(self.view.objects, file_name(self.job, "training"), path)
            return Training(file=blob, lists=lists, faces=self.view.snapshot.faces, imbalance=spread)

        self.view.require_lease(self.job)
        inputs = f"{lists} lists of {self.view.snapshot.fingerprint} to follow {self.view.snapshot.release.training}"
        return finished_steps.once(self.view.objects, self.job, Training, finished_steps.BUILDS + inputs, make)[0]

    def fill(self, task: tuple[Filling, Training | None]) -> tuple[Shard | None, bool]:
        """Write one shard, which is None if it has no faces. Also says whether an unfinished build's was reused."""
        filling, training = task
        objects = self.view.objects

        def make() -> Shard | None:
            quantizer = Quantizer.load(verified_blob(objects, training.file)) if training else None
            carried = ((shard, shard.live(self.view.dead)) for shard in map(self._open, filling.shards))
            new = batches_in(self.view, filling.stretches)
            scratch = scratch_for(objects, self.job)
            with file_errors(f"write a shard in {scratch}"):
                return write_shard(objects, self.job, carried, new, quantizer, scratch)

        self.view.require_lease(self.job)
        inputs = f"{filling} under {training and training.file.sha256}"
        return finished_steps.once(objects, self.job, Shard, finished_steps.BUILDS + inputs, make)

    def _open(self, shard: Shard) -> OpenShard:
        """Verify a shard and open it. A copy of damaged rows would get a new digest and pass every later check."""
        verify(self.view.objects, shard.blobs)
        return OpenShard(self.view.objects, shard, self._dimension)

    @property
    def _dimension(self) -> int:
        return self.view.snapshot.recipe.dimension
