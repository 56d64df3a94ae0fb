"""Searching a snapshot: the release's shards and the tail, less what is dead."""

import copy
from itertools import pairwise
from typing import NamedTuple, Protocol, Self

import numpy as np
import pyarrow as pa
from pydantic import TypeAdapter

from index.matching.matcher import Matcher, raised
from index.matching.thresholds import stretch
from index.search.filters import EVERYTHING, Filter
from index.search.ranking import Neighbours
from index.search.shard_set import NO_SERIALS, ShardSet
from index.search.tail import Tail, faces_since
from index.tables.directory import Directory
from index.tables.keys import distinct
from index.tables.view import View
from schemas.arrays import Floats, Ints, Mask
from schemas.options import Device
from schemas.readability import Readability
from schemas.results import FaceResult, Hit

_HITS = TypeAdapter(list[Hit])
_FIRST_MATCHES = 64
_MORE = 8  # the factor by which a fetch grows when the last fetch did not settle the answer
_MOST_FETCHED = 4096  # faces for one probe, to get past poor faces
_FETCHED_AT_ONCE = 1 << 18  # faces, over all the probes that fetch more
_DEMOTED = 0.1  # a stored face with a larger penalty is ranked by its score less that penalty
_LAST = 10  # caps an infinite penalty: unreadable faces rank behind all others, but still in order of score


class Shards(Protocol):
    """A release's shards, here or on other machines."""

    def search(self, queries: Floats, k: int, only: Filter, died: Ints, readability: Readability) -> Neighbours: ...


class _Judged(NamedTuple):
    """Each probe's faces in the order of its hits, as (probes, faces). A probe with fewer is padded with row -1."""

    scores: Floats
    rows: Ints  # of `faces`
    matches: Mask
    demoted: Mask
    faces: pa.Table

    def columns(self, chosen: Ints) -> _Judged:
        """Select or reorder each probe's faces. `chosen` is (places,) for all probes alike, or (probes, places)."""
        at = np.arange(len(self.rows))[:, None], chosen
        return _Judged(self.scores[at], self.rows[at], self.matches[at], self.demoted[at], self.faces)


class _Answer(NamedTuple):
    hits: list[Hit]
    more_matches: bool


class Searcher:
    """Searches one snapshot. It is immutable, so it is safe to use from several threads."""

    def __init__(
        self,
        view: View,
        shards: Shards | None = None,
        matcher: Matcher | None = None,
        device: Device = Device.CPU,
        earlier: Searcher | None = None,
    ) -> None:
        """`shards` searches the release's shards if they are not to be loaded into this process.

        The shards and people that an `earlier` searcher has loaded are not loaded again.
        """
        self.view, self.snapshot = view, view.snapshot
        self.matcher = matcher or Matcher.of(view)
        self.release = release = view.snapshot.release
        self.tail = Tail(faces_since(view, release.covers))
        loaded = [earlier._shards] if earlier and isinstance(earlier._shards, ShardSet) else []
        self._shards: Shards | None = shards or (
            ShardSet(view, release.shards, device, loaded) if release.shards else None
        )
        self.died = NO_SERIALS  # since the shards were opened
        is_same = earlier and earlier.directory.version == view.snapshot.version
        self.directory: Directory = earlier.directory if earlier and is_same else Directory(view)
        self.on_actors = shards is not None
        self._has_people = bool(view.snapshot.rows("members"))

    def after(self, view: View, died: Ints) -> Self:
        """A searcher of a later snapshot, over the same shards. `died` has the serials that died in between."""
        later = copy.copy(self)
        later.died, later.directory = distinct(self.died, died), self.directory.after(view, died)
        later._has_people = bool(view.snapshot.rows("members"))
        if view.snapshot.fingerprint == self.snapshot.fingerprint:
            later.view, later.snapshot, later.matcher = view, view.snapshot, self.matcher.after(view)
            news = View(view.objects, view.snapshot, died)  # rows this new cannot be among the earlier dead
            later.tail = self.tail.after(faces_since(news, self.snapshot.next_serial), died)
        else:  # the model has changed: the new faces cannot be searched here, but dead faces must still go
            later.tail = self.tail.after([], died)
        return later

    def nearest(self, queries: Floats, k: int, only: Filter = EVERYTHING) -> Neighbours:
        """The k nearest faces by the cosine alone. `queries` are unit vectors of the gallery's dimension."""
        queries, readability = np.ascontiguousarray(queries, np.float32), self.matcher.readability
        parts = [self._shards.search(queries, k, only, self.died, readability)] if self._shards else []
        if len(self.tail) or not parts:
            parts.append(self.tail.search(queries, k, only, readability))
        return Neighbours.merged(parts, k)

    def matches(self, queries: Floats, fpir: float, only: Filter = EVERYTHING) -> list[Hit]:
        """Every face that any of the queries matches, with its best score, best first."""
        hits: dict[str, Hit] = {}
        k = _FIRST_MATCHES
        while len(queries):
            results = self.search(queries, k, fpir, only)
            for hit in (hit for result in results for hit in result.hits if hit.match):
                if hit.face_id not in hits or hit.score > hits[hit.face_id].score:
                    hits[hit.face_id] = hit
            queries, k = queries[[result.more_matches for result in results]], _MORE * k
        return sorted(hits.values(), key=lambda hit: -hit.score)

    def search(
        self, queries: Floats, k: int, fpir: float, only: Filter = EVERYTHING, per_identity: bool = False
    ) -> list[FaceResult]:
        """Up to k hits for each probe: first its matches, and then other faces, with poor faces moved down.

        With `per_identity`, only the best face of each person is a hit.
        """
        if not len(queries):
            return []
        stated = self.matcher.threshold(fpir, self.snapshot.faces)
        penalties = self.matcher.readability.penalties(queries)
        if per_identity:
            answers = self._people(queries, k, 4 * k, only, stated.threshold)
        else:
            answers = self._faces(queries, k, k + 1, only, stated.threshold)
        basis = stated.model_dump(exclude={"threshold"})
        probes = zip(answers, raised(stated.threshold, penalties).tolist(), np.isinf(penalties).tolist(), strict=True)
        return [
            FaceResult(hits=hits, more_matches=more, threshold=threshold, unreadable=unreadable, **basis)
            for (hits, more), threshold, unreadable in probes
        ]

    def hits(self, faces: pa.Table, scores: list[float], matches: list[bool], only: Filter = EVERYTHING) -> list[Hit]:
        """Rows of the index as hits, with their people."""
        rows = only.shown(faces.drop_columns("serial"))
        for row, score, match in zip(rows, scores, matches, strict=True):
            row["score"], row["match"] = score, match
        if self._has_people:
            for row, person, name in zip(rows, *self.directory.of(faces["face_id"].to_pylist()), strict=True):
                row["person_id"], row["person_name"] = person, name
        return _HITS.validate_python(rows)

    def _answers(self, judged: _Judged, k: int, only: Filter) -> list[_Answer]:
        """Each probe's first k faces as hits."""
        found, more = judged.rows[:, :k] >= 0, (judged.matches[:, k:].sum(axis=1) > 0).tolist()
        faces = judged.faces.take(judged.rows[:, :k][found])
        hits = self.hits(faces, judged.scores[:, :k][found].tolist(), judged.matches[:, :k][found].tolist(), only)
        bounds = pairwise([0, *np.cumsum(found.sum(axis=1)).tolist()])
        return [_Answer(hits[first:stop], is_cut) for (first, stop), is_cut in zip(bounds, more, strict=True)]

    def _faces(self, queries: Floats, k: int, fetched: int, only: Filter, threshold: float) -> list[_Answer]:
        """The first k of `fetched` faces for each probe. Where poor faces took those places, more are fetched."""
        judged, may_miss_matches = self._judged(queries, fetched, only, threshold)
        answers = self._answers(judged, k, only)
        is_full = judged.rows[:, -1] >= 0
        shows_poor = judged.demoted[:, :k].any(axis=1) & (fetched < _MORE * _MORE * k)
        has_room_for_missed = may_miss_matches & ~judged.matches[:, k]
        again = np.flatnonzero(is_full & (shows_poor | has_room_for_missed))
        if fetched < _MOST_FETCHED + k:
            more = min(_MORE * fetched, _MOST_FETCHED + k)
            for part in _in_parts(again, more):
                for probe, answer in zip(part, self._faces(queries[part], k, more, only, threshold), strict=True):
                    answers[probe] = answer
        return answers

    def _people(self, queries: Floats, k: int, fetched: int, only: Filter, threshold: float) -> list[_Answer]:
        """The best face of each of the k nearest people among `fetched` faces, or more if those are too few."""
        judged, may_miss_matches = self._judged(queries, fetched, only, threshold)
        people = np.append(self._person_numbers(judged.faces), -1)[judged.rows]  # row -1 takes the -1
        lines, order = np.arange(len(queries))[:, None], np.argsort(people, axis=1, kind="stable")
        is_first = np.empty(people.shape, bool)
        is_first[lines, order] = np.diff(people[lines, order], axis=1, prepend=-1) != 0
        firsts = judged._replace(
            rows=np.where(is_first, judged.rows, -1),
            matches=judged.matches & is_first,
            demoted=judged.demoted & is_first,
        )
        best = firsts.columns(np.argsort(~is_first, axis=1, kind="stable")[:, : k + 1])
        answers = self._answers(best, k, only)
        in_doubt = best.demoted[:, :k].any(axis=1) | (may_miss_matches & ~best.matches[:, k])
        wants_more = (best.rows[:, k - 1] < 0) | (in_doubt & (fetched < _MOST_FETCHED))
        again = np.flatnonzero(wants_more & (judged.rows[:, -1] >= 0))
        for part in _in_parts(again, _MORE * fetched):
            for probe, answer in zip(
                part, self._people(queries[part], k, _MORE * fetched, only, threshold), strict=True
            ):
                answers[probe] = answer
        return answers

    def _person_numbers(self, faces: pa.Table) -> Ints:
        """One number for the faces of each name, and of each person that has none. Any other face is alone."""
        ids, numbers = faces["face_id"].to_pylist(), dict[str, int]()
        whose = zip(ids, faces["identity"].to_pylist(), *self.directory.of(ids), strict=True)
        keys = (
            f"named {identity or name}" if identity or name else person or face
            for face, identity, person, name in whose
        )
        return np.fromiter((numbers.setdefault(key, len(numbers)) for key in keys), np.int64, len(ids))

    def _judged(self, queries: Floats, fetched: int, only: Filter, threshold: float) -> tuple[_Judged, Mask]:
        """The nearest faces in the order of hits, and for which probes a face beyond them could still match."""
        found = self.nearest(queries, fetched, only)
        rows = found.ranking.rows
        scores = np.clip(found.ranking.scores.astype(float), -1, 1).round(6)
        own = self.matcher.readability.penalties(queries)
        stored = np.append(found.penalties, np.float32(0))[rows]  # row -1 takes the 0
        matches = (scores >= raised(threshold, own[:, None] + stored)) & (rows >= 0)
        # An unreadable probe has nothing to gain from another order.
        demoted = (stored > _DEMOTED) & ~matches & np.isfinite(own)[:, None]
        may_miss_matches = scores[:, -1] >= raised(threshold, own)
        judged = _Judged(scores, rows, matches, demoted, found.faces)
        if stored.any():
            merit = stretch(scores) - np.where(demoted, np.minimum(stored, _LAST), 0)
            # The last key leads: faces before padding, matches before the rest, then by merit, then by score.
            judged = judged.columns(np.lexsort((-scores, -merit, ~matches, rows < 0), axis=1))
        return judged, may_miss_matches


def _in_parts(probes: Ints, fetched: int) -> list[Ints]:
    """Split the probes that each fetch so many faces, to bound the memory that a fetch takes."""
    step = max(1, _FETCHED_AT_ONCE // fetched)
    return [probes[at : at + step] for at in range(0, len(probes), step)]
