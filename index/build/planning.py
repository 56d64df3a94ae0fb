"""Deciding what a reindex keeps and what it builds."""

import itertools
import math
from dataclasses import dataclass, replace

from index.search.sizing import is_exact
from index.tables.view import Stretch, View
from schemas.log import Shard, Training
from schemas.snapshot import Snapshot

_RETRAIN_GROWTH = 4
_RETRAIN_IMBALANCE = 1.5  # times that of the training sample
_RETRAIN_REGROUPED = 0.25  # share of the faces that were grouped after they were indexed
MOST_DEAD = 0.2  # share of the rows of a shard or a file, above which it is rewritten
_WORKING_BYTES_A_FACE = 350
_MERGE_RATIO = 2  # an old shard joins the new faces if it is at most this many times their size


@dataclass(frozen=True)
class Filling:
    """Where the faces of one new shard come from."""

    stretches: tuple[Stretch, ...] = ()
    shards: tuple[Shard, ...] = ()
    slot: int = 0

    @property
    def rows(self) -> int:
        return sum(len(stretch.positions) for stretch in self.stretches) + sum(shard.faces for shard in self.shards)

    @property
    def working_memory(self) -> int:
        """About the most bytes that filling the shard takes."""
        return self.rows * _WORKING_BYTES_A_FACE


@dataclass(frozen=True)
class BuildPlan:
    """The shards that a build keeps, and the new shards that it fills."""

    training: Training | None  # the training to keep
    kept: list[Shard]
    fillings: list[Filling]


def awaiting_templates(snapshot: Snapshot) -> list[Shard]:
    """The shards that were built before their faces were grouped, if those have been grouped since."""
    release, grouped = snapshot.release, snapshot.grouped.covers
    if not release.tuning or (grouped < release.covers and snapshot.rows_since(grouped)):
        return []
    return [shard for shard in release.shards if shard.ungrouped or not shard.terms]


def starts_afresh(view: View) -> bool:
    """Whether the gallery has outgrown its training, or needs none."""
    faces, release = view.snapshot.faces, view.snapshot.release
    if not release.training or is_exact(faces) or not all(shard.terms for shard in release.shards):  # of format 1
        return True
    spread = sum(shard.imbalance * shard.faces for shard in release.shards) / max(1, release.faces)
    regrouped = sum(shard.ungrouped for shard in awaiting_templates(view.snapshot))
    return (
        faces > _RETRAIN_GROWTH * release.training.faces
        or spread > _RETRAIN_IMBALANCE * release.training.imbalance
        or regrouped > _RETRAIN_REGROUPED * release.faces
    )


def fresh_plan(view: View, shard_size: int) -> BuildPlan:
    """A plan that keeps nothing, and builds every shard from the tables."""
    return BuildPlan(None, [], _in_slots(_split(view.stretches(), shard_size), []))


def incremental_plan(view: View, training: Training, shard_size: int, live: list[int], most_dead: float) -> BuildPlan:
    """A plan that indexes the tail, merges small shards into it, and rewrites the shards that are out of date.

    `live` counts each present shard's live faces.
    """
    release, outdated = view.snapshot.release, awaiting_templates(view.snapshot)
    fillings = _split(view.stretches(release.covers), shard_size)
    kept = []
    for faces, shard in sorted(zip(live, release.shards, strict=True), key=lambda pair: pair[0]):
        room = fillings and faces + fillings[-1].rows <= shard_size
        if room and faces <= _MERGE_RATIO * fillings[-1].rows:
            fillings[-1] = Filling(fillings[-1].stretches, (*fillings[-1].shards, shard))
        elif faces < (1 - most_dead) * shard.faces or shard in outdated:
            fillings.insert(0, Filling(shards=(shard,)))
        else:
            kept.append(shard)
    return BuildPlan(training, kept, _in_slots(fillings, kept))


def _in_slots(fillings: list[Filling], kept: list[Shard]) -> list[Filling]:
    """A new shard takes the slot of the largest shard that it replaces, or else the lowest free slot."""
    inherited = [max(each.shards, key=lambda shard: shard.faces).slot if each.shards else None for each in fillings]
    taken = {*inherited, *(shard.slot for shard in kept)}
    free = (slot for slot in itertools.count() if slot not in taken)
    return [
        replace(each, slot=next(free) if slot is None else slot) for each, slot in zip(fillings, inherited, strict=True)
    ]


def _split(stretches: list[Stretch], shard_size: int) -> list[Filling]:
    """Equal shares of the rows, each at most `shard_size`."""
    total = sum(len(stretch.positions) for stretch in stretches)
    shares: list[list[Stretch]] = [[] for _ in range(math.ceil(total / shard_size))]
    done = 0  # rows that have been shared out
    for stretch in stretches:
        rest = stretch.positions
        while rest:
            size = math.ceil(total / len(shares))
            room = size - done % size
            part, rest = rest[:room], rest[room:]
            shares[done // size].append(stretch._replace(positions=part))
            done += len(part)
    return [Filling(tuple(share)) for share in shares]
