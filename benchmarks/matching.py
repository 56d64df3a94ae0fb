"""How often strangers match, and how often enrolled people do, for each kind of poor photo, at --fpir 0.01.

    python -m benchmarks.matching DATA PACK [--people 1000] [--probes 200] [--seed 0]

DATA holds `lfw` and `scenes`. The seed deals out the people. Every gallery is made by the `facedex` command:

usual     a labelled photo of each person, half of the scenes, and turned photos of 60 others
poor      the same, and 40 more people for each kind of damage, ingested with the quality filter off
imported  the vectors of `poor`, imported with no model, so that only the gallery can tell which faces are poor

A stranger counts as matched if the photo's main face, or in a scene any one face, matches any face. A mate counts as
found if its first hit is a match with the right name, and as wrong if that hit is a match with another name.
"""

import argparse
import io
import random
import shutil
import tempfile
from contextlib import ExitStack
from pathlib import Path

import cv2
import numpy as np
from PIL import Image, ImageFilter, ImageOps

from benchmarks.commands import facedex
from index.objects.opening import open_gallery
from index.tables.view import View
from schemas.settings import Settings
from workers.service.probes import ProbeReader
from workers.service.session import open_searcher

NOISE = np.random.default_rng(0)


def turned(angle):
    return lambda image: image.rotate(angle, Image.Resampling.BICUBIC, fillcolor=(120, 120, 120))


def blurred(radius):
    return lambda image: image.filter(ImageFilter.GaussianBlur(radius))


def shaken(length):
    return lambda image: Image.fromarray(cv2.blur(np.asarray(image), (length, 1)))


def dark(image):
    return Image.fromarray(np.clip(0.15 * np.asarray(image) + NOISE.normal(0, 8, (250, 250, 3)), 0, 255).astype("u1"))


def speckled(image):
    pixels, chance = np.array(image), NOISE.random((250, 250))
    pixels[chance < 0.1], pixels[chance > 0.9] = 0, 255
    return Image.fromarray(pixels)


def covered(box, colour):
    return lambda image: (copy := image.copy()).paste(colour, box) or copy


def jpeg(image, quality=92):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


KINDS = {
    "clean": lambda image: image,
    **{f"blur of {radius} px": blurred(radius) for radius in (2, 4, 7)},
    **{f"turned {angle}": turned(angle) for angle in (30, 45, 90, 135, 180, 270)},
    **{f"shaken by {length} px": shaken(length) for length in (15, 27)},
    "dark and noisy": dark,
    "JPEG quality 4": lambda image: Image.open(io.BytesIO(jpeg(image, 4))),
    "lower half covered": covered((0, 130, 250, 250), (0, 0, 0)),
    "left half covered": covered((0, 0, 125, 250), (128, 128, 128)),
    # No spoiling in workers/vision/spoiling.py is like these.
    "negative": ImageOps.invert,
    "speckled": speckled,
    "two tones": lambda image: image.convert("L").point(lambda grey: 255 * (grey > 120)).convert("RGB"),
}


def write(path, image):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(jpeg(image))


def galleries(folder, pack, enrolled, others, scenes):
    """`enrolled` and `others` are lists of photos, one for each person."""
    photos, others = folder / "photos", iter(others)
    for photo in enrolled:
        write(photos / photo.parent.name / "1.jpg", Image.open(photo))
    for number in range(60):
        photo = next(others)
        write(photos / photo.parent.name / "1.jpg", turned((45, 180)[number % 2])(Image.open(photo)))
    for scene in scenes:
        shutil.copy(scene, photos)
    facedex("ingest", photos, "--labels", "folders", "--model", pack, "--gallery", folder / "usual")
    for spoil in list(KINDS.values())[2:]:
        for photo in (next(others) for _ in range(40)):
            write(photos / photo.name, spoil(Image.open(photo)))
    facedex("ingest", photos, "--labels", "folders", "--model", pack, "--quality", "off", "--gallery", folder / "poor")
    facedex("export", folder / "faces.parquet", "--gallery", folder / "poor")
    facedex("import", folder / "faces.parquet", "--gallery", folder / "imported")
    return [
        View.latest(open_gallery(Settings.load(gallery=str(folder / name)))) for name in ("usual", "poor", "imported")
    ]


def first_hits(views, vectors, settings):
    for view in views:
        with ExitStack() as stack:
            searcher = open_searcher(stack, view, settings)
            yield [result.hits[0] for result in searcher.search(vectors, 1, 0.01)]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("pack")
    parser.add_argument("--people", type=int, default=1000)
    parser.add_argument("--probes", type=int, default=200, help="of each kind; five times as many are clean")
    parser.add_argument("--seed", type=int, default=0)
    given, settings = parser.parse_args(), Settings.load()
    people = [sorted(folder.iterdir()) for folder in sorted((given.data / "lfw").iterdir())]
    scenes = sorted((given.data / "scenes").iterdir())
    for each in (people, scenes):
        random.Random(given.seed).shuffle(each)
    enrolled = [photos for photos in people if len(photos) > 1][: given.people]
    singles = [photos[0] for photos in people if len(photos) == 1]

    with tempfile.TemporaryDirectory() as folder:
        views = galleries(Path(folder), given.pack, [photos[0] for photos in enrolled], singles[::-1], scenes[::2])
        probes = ProbeReader(views[0].snapshot.recipe, settings)

        def main_faces(photos, spoil):
            found = probes.of_bytes(jpeg(spoil(Image.open(photo))) for photo in photos)
            names = [photo.parent.name for photo, faces in zip(photos, found, strict=True) if len(faces)]
            return names, np.concatenate([faces.vectors[:1] for faces in found])

        def matched(vectors):
            shares = (np.mean([hit.match for hit in hits]) for hits in first_hits(views, vectors, settings))
            return " | ".join(f"{share:.1%}" for share in shares)

        print("| Probes | Strangers matched: usual | poor | imported | Mates found: usual | poor | Wrong: usual |")
        in_scenes = np.concatenate([faces.vectors for faces in probes.read(map(str, scenes[1::2]))])
        print(f"| faces in scenes | {matched(in_scenes)} | | | |", flush=True)
        for kind, spoil in KINDS.items():
            count = given.probes * (5 if kind == "clean" else 1)
            mates = [photos[-1] for photos in enrolled[:count]]
            names, vectors = main_faces(mates, spoil)
            found, wrong = [], []
            for hits in first_hits(views[:2], vectors, settings):
                pairs = [(hit.identity, name) for hit, name in zip(hits, names, strict=True) if hit.match]
                found.append(f"{sum(said == name for said, name in pairs) / len(mates):.1%}")
                wrong.append(f"{sum(said not in (name, None) for said, name in pairs) / len(mates):.1%}")
            strangers = matched(main_faces(singles[:count], spoil)[1])
            print(f"| {kind} | {strangers} | {' | '.join(found)} | {wrong[0]} |", flush=True)


if __name__ == "__main__":
    main()
