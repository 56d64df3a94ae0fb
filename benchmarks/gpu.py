"""The torch engine: its agreement with the CPU, and its speed beside facenet-pytorch on the same device and cores.

    python -m benchmarks.gpu DATA [--device cuda] [--processes N] [--seconds 5] [--profile FILE] [--only PART ...]

DATA has data/scenes, data/lfw and models/mobilefacenet. It needs no Ray, Prefect, FAISS or pydantic. ResNet-100 and
InceptionResnetV1 have seeded weights here, which take the same time as real ones. Each pipeline runs from JPEG bytes,
in `--processes` processes that share the device, as ingest's actors do.
"""

import argparse
import cProfile
import io
import itertools
import multiprocessing
import os
import pstats
import tempfile
import time
from collections import Counter, defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from facenet_pytorch import MTCNN, InceptionResnetV1
from PIL import Image

from schemas.options import Architecture, Quality
from workers.learning.architectures import network_for
from workers.vision.conversion import export_onnx
from workers.vision.decoding import use_large_pillow_blocks
from workers.vision.packs import Pack, find_pack
from workers.vision.pipeline import Pipeline
from workers.vision.torch_engine import TorchEngine
from workers.vision.weights import LocalFile

PARTS = ("agreement", "embedder", "pipelines", "facenet", "peer")
KEEP_MEMORY = {"MALLOC_MMAP_THRESHOLD_": str(32 << 20), "MALLOC_TRIM_THRESHOLD_": str(128 << 20)}  # as in actors


def agreement(title, pack, cache, device, photos):
    """The faces that ingest would store, on the device and on the CPU."""
    engines = TorchEngine(device), TorchEngine("cpu")
    ours, theirs = (list(Pipeline(pack, cache, engine).process(photos, Quality.STANDARD)) for engine in engines)
    pairs = [(a.vectors, b.vectors) for a, b in zip(ours, theirs, strict=True)]
    cosines = np.concatenate([(a @ b.T).max(axis=1) for a, b in pairs if len(a) == len(b) > 0])
    print(
        f"{title}: {sum(len(a) for a, _ in pairs)} faces on {device} and {sum(len(b) for _, b in pairs)} on the CPU, "
        f"in {len(pairs)} photos of which {sum(len(a) != len(b) for a, b in pairs)} differ; "
        f"cosine at least {cosines.min():.5f}, median {np.median(cosines):.5f}, {(cosines < 0.999).sum()} under 0.999"
    )


def embedder_alone(pack, cache, device, seconds):
    embedder = Pipeline(pack, cache, TorchEngine(device)).embedder
    crops = list(np.random.default_rng(0).integers(256, size=(8 if device == "cpu" else 2048, 112, 112, 3), dtype="u1"))
    embedder.embed(crops)
    started, faces = time.perf_counter(), 0
    while (spent := time.perf_counter() - started) < seconds:
        faces += len(embedder.embed(crops))
    print(f"ResNet-100 alone, in one process, in {16 if embedder.half else 32} bits: {faces / spent:,.0f} faces/s")


def facedex(pack, cache, device):
    def counted(crops, real):
        tally["faces"] += len(crops)
        return real(crops)

    pipeline, tally = Pipeline(pack, cache, TorchEngine(device)), Counter()
    pipeline.poor_regions  # noqa: B018  (measured once, before the clock starts)
    pipeline.embedder.embed = partial(counted, real=pipeline.embedder.embed)
    return lambda photos: list(pipeline.process(photos, Quality.STANDARD)), tally


def peer(device):
    """Batched by size, which its detector needs, and in half precision on a GPU."""

    @torch.inference_mode()
    def run(photos):
        by_size = defaultdict(list)
        for data in photos:
            image = Image.open(io.BytesIO(data)).convert("RGB")
            by_size[image.size].append(image)
        crops = []
        for images in by_size.values():
            for at in range(0, len(images), 32):
                crops += [each for each in detector(images[at : at + 32]) if each is not None]
        for batch in torch.cat(crops).split(128) if crops else ():
            tally["faces"] += len(embedder(batch.to(device, kind)).cpu())

    kind, tally = torch.float16 if device == "cuda" else torch.float32, Counter()
    os.environ["TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD"] = "1"  # the package's own weights are plain pickles
    detector = MTCNN(keep_all=True, min_face_size=40, device=device)
    embedder = InceptionResnetV1().eval().to(device, kind)
    return run, tally


def one_process(make, batch, seconds, barrier, photos_by_kind):
    """For each kind of photo: the photos and faces a second, and the seconds of this process's cores for a photo."""
    torch.set_num_threads(1)
    use_large_pillow_blocks()
    (run, tally), random, results = make(), np.random.default_rng(os.getpid()), []
    for photos in photos_by_kind:
        coming = itertools.cycle(photos[at] for at in random.permutation(len(photos)))
        run(list(itertools.islice(coming, batch)))
        tally.clear()
        barrier.wait()
        started, busy, done = time.perf_counter(), time.process_time(), 0
        while (spent := time.perf_counter() - started) < seconds:
            run(list(itertools.islice(coming, batch)))
            done += batch
        results.append((done, tally["faces"], time.process_time() - busy, spent))
        barrier.wait()
    memory = torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
    del run
    torch.cuda.empty_cache()
    return results, memory


@contextmanager
def timer(processes, seconds, photos):
    """Yields a function that times a pipeline on each kind of photo. The processes serve all pipelines."""

    def speed(title, make, batch, processes=processes):
        work = partial(one_process, make, batch, seconds, manager.Barrier(processes, timeout=200))
        results, memories = zip(*pool.map(work, [list(photos.values())] * processes), strict=True)
        for kind, by_process in zip(photos, np.swapaxes(results, 0, 1), strict=True):
            (done, faces, busy, _), spent = by_process.sum(axis=0), by_process[:, 3].max()
            print(
                f"{title}, {kind}, {processes} processes: {done / spent:,.1f} photos/s, {faces / done:.2f} faces and "
                f"{1000 * busy / done:.1f} ms of a core each; {max(memories) / 1e9:.1f} GB of tensors a process"
            )

    os.environ.update(KEEP_MEMORY, OMP_NUM_THREADS="1")
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(processes, context) as pool:
        yield speed


def profile(pack, cache, device, photos):
    """Where one process spends its time, on its core and on the device."""
    engine, text = TorchEngine(device), io.StringIO()
    engine.lanes = 1
    pipeline = Pipeline(pack, cache, engine)

    def run():
        return list(pipeline.process(photos, Quality.STANDARD))

    run()
    with cProfile.Profile() as python:
        run()
    pstats.Stats(python, stream=text).strip_dirs().sort_stats("cumulative").print_stats(70)
    with torch.profiler.profile() as kernels:
        run()
    return text.getvalue() + kernels.key_averages().table("self_device_time_total", 20, max_name_column_width=120)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--processes", type=int, default=os.cpu_count())
    parser.add_argument("--seconds", type=float, default=5, help="of each timing")
    parser.add_argument("--photos", type=int, default=300, help="distinct photos of each kind, at most")
    parser.add_argument("--profile", type=Path)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    given = parser.parse_args()
    device, real = given.device, find_pack(str(given.data / "models/mobilefacenet"))
    photos = {
        kind: [path.read_bytes() for path in sorted((given.data / "data" / folder).rglob("*.jpg"))[: given.photos]]
        for kind, folder in (("scenes", "scenes"), ("portraits", "lfw"))
    }
    batch = min(512, 2 * given.photos)
    print(f"{torch.cuda.get_device_name() if device == 'cuda' else 'CPU'}, {os.cpu_count()} cores, {torch.__version__}")
    use_large_pillow_blocks()
    with tempfile.TemporaryDirectory() as folder, timer(given.processes, given.seconds, photos) as speed:
        cache = Path(folder)
        torch.manual_seed(0)
        export_onnx(network_for(Architecture.IRESNET100), 112, cache / "resnet100.onnx")
        export_onnx(InceptionResnetV1(), 160, cache / "facenet.onnx")
        resnet = replace(real, embedder=LocalFile(cache / "resnet100.onnx"))
        facenet = Pack("facenet", "", "facenet", LocalFile(cache / "facenet.onnx"), None)
        if "agreement" in given.only:
            for pack, kind in itertools.product((real, find_pack("dlib")), photos):
                agreement(f"{pack.name}, {kind}", pack, cache, device, photos[kind])
        if "embedder" in given.only:
            embedder_alone(resnet, cache, device, given.seconds)
        if "pipelines" in given.only:
            speed("YuNet + MobileFaceNet", partial(facedex, real, cache, device), batch)
            speed("YuNet + ResNet-100", partial(facedex, resnet, cache, device), batch)
        if "facenet" in given.only:
            speed("the facenet pack", partial(facedex, facenet, cache, device), batch // 2)
        if "peer" in given.only:  # it waits for the device so often that fewer processes may be faster
            for processes in sorted({1, -(-given.processes // 4), given.processes}):
                speed("facenet-pytorch", partial(peer, device), min(64, batch), processes)
        if given.profile:
            reports = (
                f"# {title}, {len(photos[kind])} {kind}\n{profile(pack, cache, device, photos[kind])}\n"
                for title, pack in (("YuNet + ResNet-100", resnet), ("the facenet pack", facenet))
                for kind in photos
            )
            given.profile.write_text("".join(reports))


if __name__ == "__main__":
    main()
