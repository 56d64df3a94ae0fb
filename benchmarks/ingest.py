"""Photos a second in steady state, for facedex and its peers on the same photos and cores, with the faces found.

    python -m benchmarks.ingest DATA [--rounds 3] [--peers OpenCV,InsightFace,facenet-pytorch]

DATA holds `data/{lfw,scenes,camera}`, `data/scenes-boxes.json` and `models/`. facedex runs its whole ingest flow,
Parquet and commits included, less the time of a run over the first 132 photos. Peers run one warm process a core and
store nothing. Rounds alternate between the contenders, and the median is shown.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import cv2
import numpy as np

from benchmarks.peers import PEERS
from index.objects.opening import open_gallery
from schemas.boxes import overlaps
from schemas.settings import Settings

CORES = os.cpu_count()
FEW = 132  # photos that warm a pipeline up: every shape of the scenes is among them
SLOW_PEERS_PHOTOS = 132


def photo_sets(data):
    large = [path for path in sorted(data.glob("camera/*/*")) if np.prod(cv2.imread(str(path)).shape[:2]) > 10e6]
    return {
        "250 px portraits": sorted(data.glob("lfw/*/*"))[:2400],
        "1024 px scenes": sorted(data.glob("scenes/*")) * 8,
        "12-16 MP photos": large * 90,
    }


def sface_shaped(models, folder):
    """A copy of the models with seeded weights in the default embedder's shape, which take as long as real ones."""
    import onnx
    import torch
    from torch import nn

    from workers.vision.conversion import export_onnx

    class Normalised(nn.Sequential):
        def forward(self, images):
            return super().forward((images - 127.5) * (1 / 128))

    def block(before, after, kernel, stride=1, groups=1):
        convolution = nn.Conv2d(before, after, kernel, stride, kernel // 2, groups=groups, bias=False)
        return [convolution, nn.BatchNorm2d(after, momentum=1), nn.PReLU(after)]

    torch.manual_seed(0)
    widths = [32, 64, 128, 128, 256, 256, *[512] * 6, 1024, 1024]  # MobileNet, at stride 1 in its first layer
    layers = block(3, 32, 3)
    for before, after in itertools.pairwise(widths):
        layers += block(before, before, 3, 2 if 64 < after != before else 1, before) + block(before, after, 1)
    network = Normalised(*layers, nn.Flatten(), nn.Linear(1024 * 7 * 7, 128))
    network(255 * torch.rand(8, 3, 112, 112))  # gives the batch normalisations their statistics
    shutil.copytree(models, folder, dirs_exist_ok=True, copy_function=shutil.copyfile)
    export_onnx(network, 112, ours := folder / "mobilefacenet/mobilefacenet.onnx")
    model = onnx.load(ours)
    for value in (model.graph.input[0], model.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_value = 1
    for path in (ours, folder / "peers/mobilefacenet_sface_layout.onnx"):
        onnx.save(model, path)
    return folder


def facedex(photos, models, first=FEW):
    from facedex import Gallery
    from index.tables.view import View

    def run(some):
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "photos")
            source.mkdir()
            for number, photo in enumerate(some):
                # Padded after the image's end, or a photo that repeats would be embedded only once.
                (source / f"{number:06d}.jpg").write_bytes(photo.read_bytes() + bytes(number))
            os.sync()
            started = time.perf_counter()
            summary = Gallery(f"{folder}/gallery").ingest(source, model=models / "mobilefacenet")
            seconds = time.perf_counter() - started
            assert summary.photos_embedded == len(some)
            view, boxes = View.latest(open_gallery(Settings.load(gallery=f"{folder}/gallery"))), [[] for _ in some]
            for rows in view.scan("faces", ["photo", "box", "rejected"]):
                for row in rows.to_pylist():
                    if row["rejected"] != "too_small":  # the peers have no other filter
                        boxes[int(Path(row["photo"]).stem)].append(row["box"])
        return seconds, boxes

    (few, _), (whole, boxes) = run(photos[:first]), run(photos)
    return (len(photos) - first) / (whole - few), boxes


def _start(name, models, warm_up, ready):
    global _process
    cv2.setNumThreads(1)
    _process = PEERS[name](models)
    for path in warm_up:
        _process(path)
    ready.wait()


def _one(path):
    return _process(path)


def peer(name, photos, models):
    context = multiprocessing.get_context("spawn")
    ready = context.Barrier(CORES + 1)
    paths = list(map(str, photos if name == "OpenCV" else photos[:SLOW_PEERS_PHOTOS]))
    with context.Pool(CORES, _start, (name, models, paths[: 20 if name == "OpenCV" else 2], ready)) as pool:
        ready.wait(120)
        started = time.perf_counter()
        boxes = pool.map(_one, paths, chunksize=4)
        return len(paths) / (time.perf_counter() - started), boxes


def faces_found(photos, boxes, truth):
    """Faces found in each photo, and the share of the labelled faces of 40 px and up among them."""
    found = []
    for photo, its_boxes in zip(photos, boxes, strict=False):
        for x, y, width, height in truth.get(photo.name, ()):
            if min(width, height) >= 40:
                wanted = np.array([[x, y, x + width, y + height]], np.float32)
                found.append(overlaps(wanted, np.array(its_boxes, np.float32).reshape(-1, 4)).max(initial=0) >= 0.5)
    return f"{np.mean([len(each) for each in boxes]):.2f}" + (f", {np.mean(found):.1%}" if found else "")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=lambda text: Path(text).resolve())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--peers", default=",".join(PEERS))
    parser.add_argument("--only", default="", help="a word of one photo set's title")
    parser.add_argument("--sface", type=Path, metavar="FOLDER", help="time SFace's shape instead, kept in FOLDER")
    options = parser.parse_args()
    from workers.cluster.runtime import connected

    models = options.data / "models"
    if options.sface:
        models = sface_shaped(models, options.sface.resolve())
    facedex(sorted(options.data.glob("data/lfw/*/*"))[:4], models, 2)  # a machine's first run checks the pack
    truth = json.loads((options.data / "data/scenes-boxes.json").read_text())
    print("| Photos | Pipeline | Photos/s | Range | Faces a photo, and share found | facedex is |")
    for title, photos in photo_sets(options.data / "data").items():
        if options.only not in title:
            continue
        rates, faces = defaultdict(list), {}
        for round_ in range(options.rounds):
            with connected():
                results = {"facedex": facedex(photos, models)}
            for name in filter(None, options.peers.split(",")):
                if name == "OpenCV" or round_ == 0:
                    results[name] = peer(name, photos, models)
            for name, (rate, boxes) in results.items():
                rates[name].append(rate)
                faces[name] = faces_found(photos, boxes, truth)
        for name, each in rates.items():
            rate = statistics.median(each)
            ratio = statistics.median(rates["facedex"]) / rate
            print(
                f"| {title} | {name} | {rate:.1f} | {min(each):.0f}-{max(each):.0f} | {faces[name]} | {ratio:.2f}x |",
                flush=True,
            )


if __name__ == "__main__":
    main()
