"""Training on a shifted domain, scored on people that training never sees.

    python -m benchmarks.training LFW PACK FOLDER [--case occlusion|size] [--losses ...] [--tune head] [--seeds 0 1]

FOLDER keeps the spoiled photos and their crops between runs. In `occlusion` a cloth covers every face from the chin to
the nose; in `size` every face is shrunk to about 18 px and enlarged again. The split and the scores are `train`'s own.
"""

import argparse
import io
import itertools
import os
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from schemas.learning import TrainOptions
from schemas.options import Device, Loss, Quality
from schemas.settings import Settings
from workers.cluster.mapping import cluster_map
from workers.learning.dataset import Dataset, split
from workers.learning.embedding import MainFaces, Shot
from workers.learning.fine_tuning import Tuner, embedded, ways_to_try
from workers.learning.hard_cases import spoiled
from workers.learning.pack_writing import describe
from workers.learning.protocols import by_person
from workers.learning.validation import scores_of
from workers.vision.devices import open_engine
from workers.vision.embedder import Embedder
from workers.vision.packs import find_pack


def shifted(lfw, pack, folder, case, run):
    paths, _ = by_person(lfw)
    if not (folder / "done").exists():
        boxes = (
            MainFaces.of(list(map(Shot, paths)), pack, Device.AUTO, run, Settings.load().node_cache).boxes
            if case == "occlusion"
            else [None] * len(paths)
        )
        for number, (path, box) in enumerate(zip(paths, boxes, strict=True)):
            (target := folder / "photos" / path.relative_to(lfw)).parent.mkdir(parents=True, exist_ok=True)
            data = path.read_bytes()
            if case == "occlusion":
                target.write_bytes(spoiled(data, box, case, seed=number))
            else:
                Image.open(io.BytesIO(data)).resize((40, 40)).resize((250, 250)).save(target, quality=90)
        (folder / "done").touch()
    return by_person(folder / "photos")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("lfw", type=Path)
    parser.add_argument("pack")
    parser.add_argument("folder", type=Path)
    parser.add_argument("--case", choices=["occlusion", "size"], default="occlusion")
    parser.add_argument("--losses", nargs="*", default=[None], choices=list(Loss))
    parser.add_argument("--tune", default="top")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    given = parser.parse_args()

    folder, cache, pack = given.folder / given.case, Settings.load().cache, find_pack(given.pack)
    with cluster_map(least_tasks=8) as run:
        paths, people = shifted(given.lfw, pack.location, folder, given.case, run)
        data = Dataset.of(
            list(paths), pack.location, Device.AUTO, pack.layout, Quality.OFF, folder, run, Settings.load().node_cache
        )
    wrong = data.misfits(people)
    print(f"{(~data.usable).sum()} without a face, {wrong.sum()} labels dropped")
    engine = open_engine(Device.CPU, os.cpu_count())
    base = Embedder(pack, engine, cache)
    for seed, loss in itertools.product(given.seeds, given.losses):
        taught, unseen = split(people, data.usable & ~wrong, TrainOptions().validation, seed)
        labels = np.unique(people[taught], return_inverse=True)[1]
        (options,) = ways_to_try(TrainOptions(loss=loss, tune=given.tune, seed=seed), base, len(taught))
        with tempfile.TemporaryDirectory() as out:
            started = time.monotonic()
            Tuner(options, base, data, taught, labels, Path(out, "state.pt"), torch.device("cpu")).write(Path(out))
            seconds = time.monotonic() - started
            describe(Path(out), "trained", pack.layout, None)
            vectors = embedded(Embedder(find_pack(out), engine, cache), data.crops, unseen)
        before, after = scores_of(data.vectors[unseen], people[unseen]), scores_of(vectors, people[unseen])
        print(
            f"seed {seed}, {options.loss}, {len(taught)} faces of {labels.max() + 1} people, {seconds:.0f} s: "
            f"from {before} to {after}; rank-1 error cut by {(after.rank1 - before.rank1) / (1 - before.rank1):.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
