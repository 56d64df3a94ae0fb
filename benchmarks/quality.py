"""Error against discard: does rejecting by our score lower recognition errors faster than by detector confidence?

    python -m benchmarks.quality DATA

Each probe is compared with a good photo of the same person, and is an error below the score that one pair of
strangers in 10,000 reaches. Probes are real photos (LFW, CFP frontal and profile), and LFW photos made into hard
cases of random strength. The score's curves were set on CFP and on the other half of LFW's people.
"""

import sys
from pathlib import Path

import numpy as np

from schemas.options import Quality
from schemas.settings import Settings
from workers.learning.hard_cases import HARD_CASES, spoiled
from workers.vision.packs import find_pack
from workers.vision.pipeline import MIN_FACE, Pipeline
from workers.vision.quality import rejections

DISCARDED = (0, 0.05, 0.1, 0.2, 0.3, 0.5)


def table(title, probes, threshold):
    """Each of `probes` is a photo's faces, and the vector of a good photo."""
    probes = [(faces, good) for faces, good in probes if len(faces)]
    wrong = np.array([faces.vectors[0] @ good < threshold for faces, good in probes])
    print(f"{title}: {len(probes)} probes\n| Discarded |", *(f"{share:.0%} |" for share in DISCARDED))
    for name, field in (("Quality score", "quality"), ("Detector confidence", "detection_scores")):
        ordered = wrong[np.argsort([getattr(faces, field)[0] for faces, _ in probes])]
        print(f"| {name} |", *(f"{ordered[int(share * len(wrong)) :].mean():.1%} |" for share in DISCARDED))
    for level in (Quality.STANDARD, Quality.STRICT):
        kept = np.array([rejections(faces.measures, level, MIN_FACE)[0] is None for faces, _ in probes])
        print(f"{level} keeps {kept.mean():.1%}, with {wrong[kept].mean():.1%} errors")


def main(root):
    pipeline = Pipeline(find_pack(f"{root}/models/mobilefacenet"), Settings.load().cache)

    def faces_of(photos):
        return list(pipeline.process(photos, Quality.STANDARD, embed_rejected=True))

    def read(paths):
        return [path.read_bytes() for path in paths]

    people = [sorted(folder.iterdir())[:2] for folder in sorted(Path(root, "data/lfw").iterdir())]
    firsts, seconds = map(read, zip(*[photos for photos in people if len(photos) == 2][1::2][:400], strict=True))
    good = np.array([faces.vectors[0] for faces in faces_of(firsts)])
    threshold = np.quantile((good @ good.T)[np.triu_indices(len(good), 1)], 1 - 1e-4)

    clean = faces_of(seconds)
    real = list(zip(clean, good, strict=True))
    for person in sorted(Path(root, "data/cfp").iterdir()):
        first, *others = faces_of(read(sorted(person.glob("*/*"))))
        real += [(faces, first.vectors[0]) for faces in others]
    table("Real photos", real, threshold)

    random, hard = np.random.default_rng(0), []
    for case in HARD_CASES:
        made = [
            spoiled(data, faces.boxes[0], case, random.random()) for data, faces in zip(seconds, clean, strict=True)
        ]
        hard += zip(faces_of(made), good, strict=True)
    table("Hard cases", hard, threshold)


if __name__ == "__main__":
    main(*sys.argv[1:])
