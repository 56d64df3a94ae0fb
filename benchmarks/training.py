"""Each loss on a shifted domain, scored on people that training never sees.

    python -m benchmarks.training LFW PACK FOLDER [--case occlusion|size] [--losses ...] [--tune all]

FOLDER keeps the spoiled photos and their crops between runs. In `occlusion` a cloth covers every face from the chin to
the nose; in `size` every face is shrunk to about 18 px and enlarged again. The split and the scores are `train`'s own.
"""

import argparse
import io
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
from workers.learning.fine_tuning import Tuner, embedded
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
    parser.add_argument("--losses", nargs="*", default=list(Loss))
    parser.add_argument("--tune", default="head")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()

    folder, cache, pack = given.folder / given.case, Settings.load().cache, find_pack(given.pack)
    with cluster_map(least_tasks=8) as run:
        paths, people = shifted(given.lfw, pack.location, folder, given.case, run)
        data = Dataset.of(
            list(paths), pack.location, Device.AUTO, pack.layout, Quality.OFF, folder, run, Settings.load().node_cache
        )
    wrong = data.misfits(people)
    taught, unseen = split(people, data.usable & ~wrong, TrainOptions().validation, given.seed)
    labels = np.unique(people[taught], return_inverse=True)[1]
    print(f"{(~data.usable).sum()} without a face, {wrong.sum()} labels dropped")
    print(f"{len(taught)} faces of {labels.max() + 1} people; {len(unseen)} of {len(set(people[unseen]))} held out")
    print(f"untrained: {scores_of(data.vectors[unseen], people[unseen])}", flush=True)
    engine = open_engine(Device.CPU, os.cpu_count())
    base = Embedder(pack, engine, cache)
    for loss in given.losses:
        with tempfile.TemporaryDirectory() as out:
            started, options = time.monotonic(), TrainOptions(loss=loss, tune=given.tune, seed=given.seed)
            Tuner(options, base, data, taught, labels, Path(out, "state.pt"), torch.device("cpu")).write(Path(out))
            seconds = time.monotonic() - started
            describe(Path(out), "trained", pack.layout, None)
            vectors = embedded(Embedder(find_pack(out), engine, cache), data.crops, unseen)
        print(f"{loss}: {scores_of(vectors, people[unseen])}, {seconds:.0f} s", flush=True)


if __name__ == "__main__":
    main()
