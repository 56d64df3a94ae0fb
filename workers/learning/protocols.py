"""The two evaluations: 1:1 over a list of pairs, and open-set 1:N over a folder for each person."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from index.parallel import MapFunction
from index.sources.source import Source
from schemas.arrays import Floats, Ints, Mask
from schemas.errors import InputError
from schemas.learning import HardCase, IdentifyScores, PairScores
from schemas.options import Device
from schemas.readability import PoorRegions
from schemas.settings import NodeCache
from workers.learning.embedding import MainFaces, Shot
from workers.learning.hard_cases import HARD_CASES
from workers.learning.joint_bayes import JointBayes
from workers.learning.metrics import cross_validated, roc, true_rates
from workers.learning.pair_list import Pair
from workers.learning.ranks import Distractors, Ranks, Watchlist, rank_probes
from workers.learning.report import Curve, Findings, Mistake
from workers.models.gallery_pack import model_of
from workers.vision.packs import find_pack

_FOLDS = 10
_RATES = (0.1, 0.01, 0.001, 0.0001)
_RANKS = (1, 5, 10)
_SPOILED = 300  # probes that each hard case is made of
_MISTAKES = 12  # shown of each kind


@dataclass(frozen=True)
class Evaluator:
    model: str
    device: Device
    cache: NodeCache
    run: MapFunction
    regions: PoorRegions

    def pairs(self, pairs: Sequence[Pair], folds: int | None) -> tuple[PairScores, Findings]:
        paths, at = np.unique(np.array([(pair.a, pair.b) for pair in pairs]), return_inverse=True)
        a, b = at.reshape(-1, 2).T
        same = np.array([pair.same for pair in pairs])
        faces = self._faces(paths)
        scores = self._scores(faces.vectors[a], faces.vectors[b])
        scores[~(faces.found[a] & faces.found[b])] = -np.inf
        if folds and folds > 1:
            fold_of = np.arange(len(pairs)) * folds // len(pairs)
        else:  # dealt out in turn, so that each fold has its share of both kinds however the list is ordered
            fold_of = np.argsort(np.argsort(same, kind="stable")) % min(_FOLDS, len(pairs))
        right, threshold = cross_validated(scores, same, fold_of)

        def accepted(chosen: Ints, spoiled: MainFaces) -> Mask:
            kept: Mask = spoiled.found & (self._scores(faces.vectors[a[same][chosen]], spoiled.vectors) >= threshold)
            return kept

        profile = (faces.profile[a] | faces.profile[b])[same]
        fold_accuracies = np.bincount(fold_of, right) / np.bincount(fold_of)
        result = PairScores(
            accuracy=round(float(right.mean()), 5),
            accuracy_deviation=round(float(np.std(fold_accuracies)), 5),
            threshold=round(threshold, 4),
            tar_at_far=true_rates(scores[same], scores[~same], _RATES),
            pairs=len(pairs),
            photos_missed=int((~faces.found).sum()),
            hard_cases=self._hard_cases(paths, faces, b[same], right[same], profile, accepted),
        )
        order = np.argsort(scores)
        wrong = {
            "The same person, rejected": order[(same & ~right)[order]],
            "Different people, accepted": order[(~same & ~right)[order]][::-1],
        }
        mistakes = {
            title: [Mistake.between(paths, faces.boxes, a[row], b[row], scores[row]) for row in rows[:_MISTAKES]]
            for title, rows in wrong.items()
        }
        curve = Curve("ROC", "False accept rate", "True accept rate", roc(scores[same], scores[~same]))
        return result, Findings([curve], mistakes)

    def identify(
        self, photos: Path, distractors: int | Path | None, drop_mates: bool
    ) -> tuple[IdentifyScores, Findings]:
        """Enrol the first photo of each person who has several, and search for the rest.

        People with one photo are the distractors, unless `distractors` is a folder of other photos.
        """
        paths, people = by_person(photos)
        first = np.diff(people, prepend=-1) != 0
        several = np.bincount(people)[people] > 1
        if (first & several).sum() < 2:
            raise InputError(f"{photos} needs a folder for each person, and two people with two photos or more.")
        others = _photos_under(distractors) if isinstance(distractors, Path) else paths[~several]
        wanted = distractors if isinstance(distractors, int) else None
        paths = np.concatenate([paths[several], others[:wanted]])
        people, first = people[several], first[several]
        faces = self._faces(paths)

        mates, probes = np.flatnonzero(first), np.flatnonzero(~first)
        own = np.searchsorted(mates, probes) - 1
        crowd = Distractors.among(faces, len(people), people, wanted, drop_mates)

        def ranked(vectors: Floats, chosen: Ints | slice) -> Ranks:
            return rank_probes(vectors, own[chosen], faces.vectors[mates], crowd)

        ranks = ranked(faces.vectors[probes], slice(None))
        right = ranks.rank == 1
        watchlist = Watchlist.of(faces.vectors[mates], crowd, model_of(find_pack(self.model)), self.regions)
        true = np.where(right, ranks.mate_score, -np.inf)
        false = ranks.other_score[faces.found[probes]]
        result = IdentifyScores(
            rank1=round(float(right.mean()), 4),
            rank_k={str(k): round(float(np.mean(ranks.rank <= k)), 4) for k in _RANKS},
            tpir_at_fpir=true_rates(true, false, _RATES),
            people=len(mates),
            probes=len(probes),
            distractors=len(crowd.rows),
            synthetic_distractors=crowd.synthetic,
            distractors_dropped=crowd.dropped,
            photos_missed=int((~faces.found).sum()),
            hard_cases=self._hard_cases(
                paths,
                faces,
                probes,
                right,
                faces.profile[probes],
                lambda chosen, spoiled: ranked(spoiled.vectors, chosen).rank == 1,
                lambda chosen, vectors: watchlist.matches_others(vectors, own[chosen]),
            ),
        )
        rivals = np.concatenate([mates, crowd.rows])
        lost = np.flatnonzero(~right & faces.found[probes] & (ranks.other < len(rivals)))
        lost = lost[np.argsort(-ranks.other_score[lost])[:_MISTAKES]]
        mistakes = [
            Mistake.between(paths, faces.boxes, probes[row], rivals[ranks.other[row]], ranks.other_score[row])
            for row in lost
        ]
        cmc = [(float(k), float(np.mean(ranks.rank <= k))) for k in np.unique(np.geomspace(1, 100, 30).round())]
        curves = [
            Curve("CMC", "Rank", "Share found", cmc),
            Curve(
                "Open-set ROC",
                "False positive identification rate",
                "True positive identification rate",
                roc(true, false),
            ),
        ]
        return result, Findings(curves, {"Someone else ranked first": mistakes})

    def _scores(self, a: Floats, b: Floats) -> Floats:
        """Cosines, or log-likelihood ratios for a Joint Bayesian pack."""
        model = JointBayes.of_pack(self.model)
        scores = model.ratio(model.before_head(a), model.before_head(b)) if model else np.einsum("ij,ij->i", a, b)
        return np.asarray(scores, np.float32)

    def _faces(self, paths: np.ndarray) -> MainFaces:
        return MainFaces.of([Shot(path) for path in paths], self.model, self.device, self.run, self.cache)

    def _hard_cases(
        self,
        paths: np.ndarray,
        faces: MainFaces,
        probes: Ints,
        right: Mask,
        profile: Mask,
        judge: Callable[[Ints, MainFaces], Mask],
        matches_others: Callable[[Ints, Floats], Mask] | None = None,
    ) -> dict[str, HardCase]:
        """Score the real profile faces, and every other hard case by spoiling one shared sample of the probes.

        `judge` and `matches_others` take positions in `probes`.
        """

        def scores(chosen: Ints, its_right: Mask, vectors: Floats) -> HardCase:
            strangers = round(float(matches_others(chosen, vectors).mean()), 4) if matches_others else None
            return HardCase(probes=len(chosen), right=round(float(its_right.mean()), 4), strangers_matched=strangers)

        cases = {}
        if len(profiles := np.flatnonzero(profile)):
            cases["profile"] = scores(profiles, right[profiles], faces.vectors[probes[profiles]])
        frontal = np.flatnonzero(faces.found[probes] & ~profile)
        chosen = np.random.default_rng(0).permutation(frontal)[:_SPOILED]
        if len(chosen):
            cases["unspoiled"] = scores(chosen, right[chosen], faces.vectors[probes[chosen]])
            for case in HARD_CASES:
                shots = [Shot(paths[row], case, faces.boxes[row]) for row in probes[chosen]]
                spoiled = MainFaces.of(shots, self.model, self.device, self.run, self.cache)
                cases[case] = scores(chosen, judge(chosen, spoiled), spoiled.vectors)
        return cases


def _photos_under(folder: Path) -> np.ndarray:
    source = Source(str(folder))
    source.check()
    return np.array(sorted(folder / entry.key for entry in source.photos(Counter())), object)


def by_person(folder: Path) -> tuple[np.ndarray, Ints]:
    """The photos in order, and a rising number for the top folder that each is in."""
    paths = np.array([path for path in _photos_under(folder) if path.parent != folder], object)
    tops = np.array([path.relative_to(folder).parts[0] for path in paths], object)
    return paths, np.cumsum(tops != np.roll(tops, 1), dtype=np.int64)
