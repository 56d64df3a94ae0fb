"""Agglomerative clustering along the edges of a neighbour graph, under cannot-link constraints."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from index.people.bars import Bars, Groups, Verdicts
from index.tables.keys import distinct
from schemas.arrays import Floats, Ints

_VALUES_AT_ONCE = 1 << 17  # stays in the processor's cache
_SPARE = 5  # room for this many times the clusters, since their neighbours come next


@dataclass(eq=False, slots=True)
class Limits:
    """What keeps a cluster from joining others. The clusters of one name are one person, and share their limits."""

    name: str | None = None
    photos: set[str] = field(default_factory=set)
    people: set[int] = field(default_factory=set)  # that its faces were in
    apart: set[int] = field(default_factory=set)  # the people that some face of it is not
    taken_by: Limits | None = None

    def latest(self) -> Limits:
        limits = self
        while limits.taken_by:
            limits = limits.taken_by
        return limits

    def allow(self, other: Limits) -> bool:
        if other is self:
            return True
        if self.name and other.name:
            return False
        unopposed = self.apart.isdisjoint(other.people) and other.apart.isdisjoint(self.people)
        return unopposed and self.photos.isdisjoint(other.photos)

    def join(self, other: Limits) -> None:
        if other is self:
            return
        large, small = (self, other) if len(self.photos) >= len(other.photos) else (other, self)
        large.name = large.name or small.name
        large.photos |= small.photos
        large.people |= small.people
        large.apart |= small.apart
        small.taken_by = large


class NearMisses(NamedTuple):
    a: Ints
    b: Ints
    scores: Floats


class Clusters:
    """Clusters are numbered as they are added. A cluster that joins another lives on under that one's number."""

    def __init__(self, bars: Bars, dimension: int) -> None:
        self._bars = bars
        self.sums: Floats = np.empty((0, dimension), np.float32)
        self._groups = Groups(*np.empty((3, 0), np.float32))
        self._limits: list[Limits] = []
        self.roots: Ints = np.empty(0, np.int64)  # the number that each cluster lives on under
        self._edges: Ints = np.empty(0, np.int64)  # each holds two cluster numbers, in its high and low half

    @property
    def sizes(self) -> Floats:
        """How many vectors each sum holds. A cluster with none joins no other."""
        return self._groups.sizes

    def add(self, limits: Sequence[Limits], parts: Iterable[tuple[Ints, Floats, Floats]]) -> None:
        """Add a cluster for each of `limits`.

        Each part has some faces' cluster numbers, vectors and penalties. A face whose number is -1 is left out.
        """
        first, count = len(self._limits), len(self._limits) + len(limits)
        if count > len(self.sums):
            stored = self.sums[:first]
            self.sums = np.zeros((_SPARE * count, stored.shape[1]), np.float32)  # untouched pages cost nothing
            self.sums[:first] = stored
        self._groups = Groups(*(np.pad(values, (0, len(limits))) for values in self._groups))
        for numbers, vectors, penalties in parts:
            rows = np.flatnonzero((numbers >= 0) & np.isfinite(penalties))
            _add_rows(self.sums, numbers[rows], vectors, rows)
            np.add.at(self._groups.sizes, numbers[rows], 1)
            np.add.at(self._groups.penalties, numbers[rows], penalties[rows])
        self._groups.squares[first:] = np.vecdot(self.sums[first:count], self.sums[first:count])
        self.roots = np.append(self.roots, np.arange(first, count))
        self._limits += limits

    def merge(self, a: Ints, b: Ints) -> None:
        """Add edges between these clusters, and join clusters along all edges until no pair reaches its bar."""
        self._edges = np.append(self._edges, a << 32 | b)
        changed = np.ones(len(self.roots), bool)
        while changed.any():
            a, b = self._ends()
            due = changed[a] | changed[b]
            a, b = a[due], b[due]
            verdicts = self._judge(a, b)
            passed = np.flatnonzero(verdicts.margins >= 0)
            passed = passed[np.argsort(-verdicts.scores[passed], kind="stable")]
            changed[:] = False
            changed[self._round(a[passed], b[passed])] = True

    def join_if_allowed(self, a: int, b: int) -> None:
        """Join two clusters whatever their score."""
        if self.roots[a] != self.roots[b]:
            self._round(self.roots[[a]], self.roots[[b]])

    def near_misses(self) -> NearMisses:
        """The pairs that may be joined and fell short, except pairs of lone faces, which are too often strangers."""
        a, b = self._ends()
        verdicts = self._judge(a, b)
        close = np.flatnonzero((verdicts.near_misses >= 0) & (self.sizes[a] + self.sizes[b] > 2))
        limits = ((self._limits[a[edge]].latest(), self._limits[b[edge]].latest()) for edge in close)
        close = close[np.array([ours is not theirs and ours.allow(theirs) for ours, theirs in limits], bool)]
        return NearMisses(a[close], b[close], np.tanh(verdicts.scores[close]))

    def _ends(self) -> tuple[Ints, Ints]:
        """Move the edges to the clusters' present numbers, and drop those that repeat or lie within a cluster."""
        a, b = self.roots[self._edges >> 32], self.roots[self._edges & 0xFFFFFFFF]
        useful = (a != b) & (self.sizes[a] > 0) & (self.sizes[b] > 0)
        self._edges = distinct((np.minimum(a, b) << 32 | np.maximum(a, b))[useful])
        return self._edges >> 32, self._edges & 0xFFFFFFFF

    def _products(self, a: Ints, b: Ints) -> Floats:
        products, step = np.empty(len(a), np.float32), max(1, _VALUES_AT_ONCE // self.sums.shape[1])
        for at in range(0, len(a), step):
            part = slice(at, at + step)
            products[part] = np.vecdot(self.sums[a[part]], self.sums[b[part]])
        return products

    def _judge(self, a: Ints, b: Ints) -> Verdicts:
        ours, theirs = (Groups(*(values[ends] for values in self._groups)) for ends in (a, b))
        return self._bars.judge(ours, theirs, self._products(a, b))

    def _round(self, a: Ints, b: Ints) -> list[int]:
        """Join the pairs in order, each smaller cluster to the larger. Returns the clusters to judge again.

        A cluster joins only its best partner, and at most doubles, since its scores are out of date after that.
        """
        swapped = self.sizes[a] < self.sizes[b]
        larger, smaller = np.where(swapped, b, a), np.where(swapped, a, b)
        room: dict[int, float] = {}  # of each cluster that has met its best partner
        hosts, guests = [], []
        pairs = zip(
            larger.tolist(), smaller.tolist(), self.sizes[larger].tolist(), self.sizes[smaller].tolist(), strict=True
        )
        for host, guest, host_size, guest_size in pairs:
            if host in room and guest in room:
                continue
            ours, theirs = self._limits[host].latest(), self._limits[guest].latest()
            if not ours.allow(theirs):
                continue
            if guest in room or room.get(host, host_size) < guest_size:
                room.setdefault(host, 0)
                room.setdefault(guest, 0)
                continue
            ours.join(theirs)
            room[host], room[guest] = room.get(host, host_size) - guest_size, 0
            hosts.append(host)
            guests.append(guest)
        self._absorb(np.array(hosts, np.int64), np.array(guests, np.int64))
        return list(room)

    def _absorb(self, hosts: Ints, guests: Ints) -> None:
        _add_rows(self.sums, hosts, self.sums, guests)
        for values in (self._groups.sizes, self._groups.penalties):
            np.add.at(values, hosts, values[guests])
        grown = distinct(hosts)
        self._groups.squares[grown] = self._products(grown, grown)
        self.roots[guests] = hosts
        self.roots = self.roots[self.roots]


def _add_rows(sums: Floats, targets: Ints, vectors: Floats, rows: Ints) -> None:
    """Add each of these rows of `vectors` to its target's sum. `np.add.at` does the same, many times slower."""
    order = np.argsort(targets, kind="stable")
    turns = np.arange(len(order)) - np.searchsorted(targets[order], targets[order])  # 0 for each target's first row
    by_turn = order[np.argsort(turns, kind="stable")]
    step = max(1, _VALUES_AT_ONCE // sums.shape[1])
    for turn in np.split(by_turn, np.cumsum(np.bincount(turns))[:-1]):
        for at in range(0, len(turn), step):
            part = turn[at : at + step]
            sums[targets[part]] += vectors[rows[part]]
