"""Training a pack on a folder for each person, and keeping it only if it does better on people it has not seen."""

import os
import shutil
import time
from pathlib import Path

import numpy as np
import torch

from index.tables.keys import content_hash
from schemas.errors import InputError, UsageError
from schemas.learning import TrainOptions, TrainSummary
from schemas.options import Device, Loss, Tune
from schemas.settings import Settings
from workers.cluster.mapping import cluster_map
from workers.learning.dataset import Dataset, split
from workers.learning.fine_tuning import Tuner, embedded, ways_to_try
from workers.learning.metrics import stranger_scores
from workers.learning.pack_writing import describe, describe_strangers
from workers.learning.protocols import by_person
from workers.learning.validation import is_better, merit, scores_of
from workers.models.gallery_pack import gallery_pack, snapshot_or_blank
from workers.vision.devices import chosen_device, open_engine
from workers.vision.embedder import Embedder
from workers.vision.packs import find_pack

_TASKS_WORTH_A_RAY = 8


def train(photos: Path, out: Path, options: TrainOptions, settings: Settings, force: bool) -> TrainSummary:
    started = time.monotonic()
    out = out.expanduser().resolve()
    if out.exists() and (out.is_file() or any(out.iterdir())):
        raise InputError(f"{out} is not empty, and a gallery may depend on what is in it. Give --out a new folder.")
    if options.loss is Loss.JOINT_BAYES and (options.arch or options.tune in (Tune.TOP, Tune.ALL)):
        raise UsageError("--loss joint-bayes fits a head. Train the network first, and then give its pack as --model.")
    pack = gallery_pack(snapshot_or_blank(settings).recipe, settings.model)
    if options.tune in (Tune.TOP, Tune.ALL) and not options.arch and pack.layout != "arcface":
        raise UsageError(f"--tune {options.tune} needs a pack of the ArcFace layout, and {pack.name} has another.")
    layout = "arcface" if options.arch else pack.layout
    paths, people = by_person(photos.expanduser().absolute())
    engine = open_engine(settings.device, os.cpu_count() or 1)
    base = Embedder(pack, engine, settings.cache)

    # A run that is killed finds its crops and its last epoch here again, as long as its inputs are the same.
    work = out.with_name(f".{out.name}.training")
    files = [(path, path.stat().st_mtime_ns) for path in paths]
    run_folder = work / content_hash(f"{files} {pack.fingerprint()} {layout} {options.quality}".encode())
    try:
        work.mkdir(mode=0o700, parents=True, exist_ok=True)
        run_folder.mkdir(exist_ok=True)
    except OSError as error:
        raise InputError(f"Cannot write beside {out}: {error.strerror}.") from None
    try:
        with cluster_map(_TASKS_WORTH_A_RAY, networks=settings) as run:
            data = Dataset.of(
                list(paths),
                pack.location,
                settings.device,
                layout,
                options.quality,
                run_folder,
                run,
                settings.node_cache,
            )
        wrong = data.misfits(people)
        taught, unseen = split(people, data.usable & ~wrong, options.validation, options.seed)
    except InputError:
        shutil.rmtree(work)
        raise

    labels = np.unique(people[taught], return_inverse=True)[1]
    device = torch.device("cuda" if chosen_device(settings.device) is Device.CUDA else "cpu")
    before, outcomes = scores_of(data.vectors[unseen], people[unseen]), []
    for way in ways_to_try(options, base, len(taught)):
        draft = run_folder / content_hash(way.model_dump_json().encode())
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir()
        losses = Tuner(way, base, data, taught, labels, draft.with_suffix(".pt"), device).write(draft)
        describe(draft, out.name, layout, pack.yunet.fetch(settings.cache) if pack.yunet else None)
        # Scored as it will be used: loaded from its folder.
        vectors = embedded(Embedder(find_pack(str(draft)), engine, settings.cache), data.crops, unseen)
        describe_strangers(draft, stranger_scores(vectors, people[unseen]))
        outcomes.append((scores_of(vectors, people[unseen]), way, draft, losses))
    improved = [outcome for outcome in outcomes if is_better(outcome[0], before)]
    after, way, draft, losses = max(improved or outcomes, key=lambda outcome: merit(outcome[0]))
    better = bool(improved)
    if better or force:
        draft.replace(out)
    shutil.rmtree(work)
    return TrainSummary(
        better=better,
        tuned=None if way.arch else way.tune,
        pack=str(out) if better or force else None,
        before=before,
        after=after,
        people_trained=labels.max() + 1,
        faces_trained=len(taught),
        people_validated=len(np.unique(people[unseen])),
        photos_unusable=int((~data.usable).sum()),
        labels_dropped=[os.fsencode(path).decode(errors="replace") for path in paths[wrong]],
        losses=[round(loss, 4) for loss in losses],
        seconds=round(time.monotonic() - started, 2),
    )
