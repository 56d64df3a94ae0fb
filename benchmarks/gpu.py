"""The torch engine: its agreement with the CPU, and its speed beside facenet-pytorch on the same device and cores.

    python -m benchmarks.gpu PHOTOS PACK [--device cuda] [--processes 8] [--photos 4000]

PHOTOS is a folder of 1024 px JPEG scenes, and PACK a pack folder with real weights and YuNet. It needs no Ray, Prefect,
FAISS or pydantic. ResNet-100 and InceptionResnetV1 have seeded weights here, which take the same time as real ones.
Each pipeline runs in `--processes` processes that share the device, as ingest's actors do.
"""

import argparse
import io
import itertools
import multiprocessing
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from facenet_pytorch import MTCNN, InceptionResnetV1
from PIL import Image

from schemas.options import Architecture, Quality
from workers.learning.architectures import network_for
from workers.vision import photo
from workers.vision.conversion import export_onnx
from workers.vision.packs import Pack, find_pack
from workers.vision.pipeline import Pipeline
from workers.vision.torch_engine import TorchEngine
from workers.vision.weights import LocalFile


def agreement(pack, cache, device, photos):
    engines = TorchEngine(device), TorchEngine("cpu")
    ours, theirs = (list(Pipeline(pack, cache, engine).process(photos, Quality.OFF)) for engine in engines)
    alike = [(a, b) for a, b in zip(ours, theirs, strict=True) if len(a) == len(b) > 0]
    cosines = np.concatenate([(a.vectors @ b.vectors.T).max(axis=1) for a, b in alike])
    print(
        f"faces on {device} {sum(map(len, ours))}, on the CPU {sum(map(len, theirs))}; "
        f"cosine at least {cosines.min():.4f}, median {np.median(cosines):.5f}"
    )


def facedex(pack, cache, device):
    def clocked(owner, method, stage):
        def run(*arguments):
            started = time.perf_counter()
            result = real(*arguments)
            stages[stage] += time.perf_counter() - started
            return result

        real = getattr(owner, method)
        setattr(owner, method, run)

    pipeline, stages = Pipeline(pack, cache, TorchEngine(device)), Counter()
    clocked(photo.Photo, "decode", "decode")
    clocked(pipeline, "detect", "detect, with its decoding")
    clocked(pipeline.embedder, "crops", "align")
    clocked(pipeline.embedder, "embed", "embed")
    return lambda photos: sum(len(faces.vectors) for faces in pipeline.process(photos, Quality.OFF)), stages


def peer(device):
    """Batched by size, which its detector needs, and in half precision on a GPU."""

    @torch.inference_mode()
    def run(photos):
        by_size, faces = defaultdict(list), 0
        for data in photos:
            image = Image.open(io.BytesIO(data)).convert("RGB")
            by_size[image.size].append(image)
        for images in by_size.values():
            for at in range(0, len(images), 32):
                if crops := [each for each in detector(images[at : at + 32]) if each is not None]:
                    faces += len(embedder(torch.cat(crops).to(device, kind)).cpu())
        return faces

    kind = torch.float16 if device == "cuda" else torch.float32
    detector, embedder = (
        MTCNN(keep_all=True, min_face_size=40, device=device),
        InceptionResnetV1().eval().to(device, kind),
    )
    return run, Counter()


def one_process(make, photos, barrier):
    torch.set_num_threads(1)
    run, stages = make()
    run(photos[: len(photos) // 2])
    stages.clear()
    barrier.wait()
    started = time.perf_counter()
    return run(photos), time.perf_counter() - started, stages


def speed(title, make, photos, processes):
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        work = partial(one_process, make, barrier=manager.Barrier(processes, timeout=300))
        faces, seconds, stages = zip(*pool.map(work, [photos[at::processes] for at in range(processes)]), strict=True)
    by_stage = {stage: round(1000 * spent / len(photos), 2) for stage, spent in sum(stages, Counter()).items()}
    print(f"{title}: {len(photos) / max(seconds):,.1f} photos/s, {sum(faces) / len(photos):.2f} faces each")
    print(f"  ms of a thread for each photo: {by_stage}" if by_stage else "", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("pack", type=find_pack)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=8)
    parser.add_argument("--photos", type=int, default=4000)
    given = parser.parse_args()
    distinct = [path.read_bytes() for path in sorted(given.folder.rglob("*.jpg"))[: given.photos]]
    photos = list(itertools.islice(itertools.cycle(distinct), given.photos))
    with tempfile.TemporaryDirectory() as folder:
        cache = Path(folder)
        agreement(given.pack, cache, given.device, distinct)
        torch.manual_seed(0)
        export_onnx(network_for(Architecture.IRESNET100), 112, cache / "resnet100.onnx")
        export_onnx(InceptionResnetV1(), 160, cache / "facenet.onnx")
        resnet = replace(given.pack, embedder=LocalFile(cache / "resnet100.onnx"))
        facenet = Pack("facenet", "", "facenet", LocalFile(cache / "facenet.onnx"), None)

        embedder = Pipeline(resnet, cache, TorchEngine(given.device)).embedder
        crops = list(np.random.default_rng(0).integers(256, size=(given.photos, 112, 112, 3), dtype=np.uint8))
        embedder.embed(crops)
        started = time.perf_counter()
        embedder.embed(crops)
        print(f"ResNet-100 alone, seeded: {len(crops) / (time.perf_counter() - started):,.0f} faces/s", flush=True)
        speed("YuNet + ResNet-100, seeded", partial(facedex, resnet, cache, given.device), photos, given.processes)
        speed("the facenet pack, seeded", partial(facedex, facenet, cache, given.device), photos, given.processes)
        speed("facenet-pytorch, seeded", partial(peer, given.device), photos, given.processes)


if __name__ == "__main__":
    main()
