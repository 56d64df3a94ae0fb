"""How often strangers match at --fpir 0.01, and how many true matches that costs.

    facedex ingest DATA/lfw --labels folders --model PACK --gallery G
    python -m benchmarks.thresholds G

Each split enrols the main faces of some people, less one photo of those who have several. Everyone else is a stranger.
"""

import sys

import numpy as np
import pyarrow as pa

from index.matching.calibration import measure
from index.matching.matcher import Matcher
from index.matching.thresholds import score_at, stretch
from index.objects.opening import open_gallery
from index.tables.parquet import vectors_of
from index.tables.view import View
from schemas.settings import Settings

RATE = 0.01
SPLITS = 5


def split(vectors, people, size, labelled, seed, model, pack):
    random = np.random.default_rng(seed)
    enrolled_people = random.permutation(people.max() + 1)[:size]
    enrolled = np.isin(people, enrolled_people)
    strangers = vectors[~enrolled]
    photos = (np.flatnonzero(people == person) for person in enrolled_people)
    mated = [random.choice(own) for own in photos if len(own) > 1]
    enrolled[mated] = False
    gallery, labels = vectors[enrolled], people[enrolled]

    calibration, readability = measure(gallery, labels if labelled else np.full(len(labels), -1), model, pack)
    threshold = score_at(calibration, RATE, len(gallery))

    def penalised(probes):
        penalties = readability.penalties(probes)[:, None] + readability.penalties(gallery)
        return np.tanh(stretch(probes @ gallery.T) - penalties)

    best = penalised(strangers).max(axis=1)
    true = np.where(people[mated, None] == labels, penalised(vectors[mated]), -1).max(axis=1)
    return (
        threshold,
        (best >= threshold).mean(),
        (true >= threshold).mean(),
        (true >= np.quantile(best, 1 - RATE)).mean(),
    )


def main(gallery):
    view = View.latest(open_gallery(Settings.load(gallery=gallery)))
    rows = pa.concat_tables(view.searchable(view.stretches(), ["identity", "photo", "embedding"])).sort_by("photo")
    rows = rows.filter(rows["identity"].is_valid())
    vectors = vectors_of(rows, view.snapshot.recipe.dimension)
    people = np.unique(rows["identity"].to_pylist(), return_inverse=True)[1]
    model, pack = view.snapshot.recipe.model, Matcher.of(view).readability.pack
    print(
        "| People | Labels | Threshold | Strangers matched | True matches kept | At the best threshold in hindsight |"
    )
    for size in (120, 300, 1000, 3000):
        for labelled in (True, False):
            threshold, *shares = np.mean(
                [split(vectors, people, size, labelled, seed, model, pack) for seed in range(SPLITS)], axis=0
            )
            print(
                f"| {size:,} | {'yes' if labelled else 'no'} | {threshold:.3f} |",
                *(f"{share:.1%} |" for share in shares),
            )


if __name__ == "__main__":
    main(*sys.argv[1:])
