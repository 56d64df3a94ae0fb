"""Grouping one batch of faces with each other and with the people around them."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from index.parallel import MapFunction
from index.people.bars import Bars
from index.people.merging import Clusters, Limits
from index.people.neighbours import NEIGHBOURS, Pairs, leads_among, leads_of, nearest_pairs, neighbours_of, scanning
from index.people.roll import Member, Roll, stored_people
from index.people.settling import settle
from index.search.fetching import stored_faces
from index.search.filters import Filter
from index.search.searcher import Searcher
from index.tables.keys import distinct
from index.tables.parquet import nulls
from index.tables.segments import Edit
from index.tables.view import View
from schemas.arrays import Floats, Ints, unit
from schemas.tables import LEADS, Lead

SAMPLE = 64  # faces of a stored group that make its template
_MOST_FETCHED = 4096  # faces around a template
FEW = 8  # lone faces are few if there is at most one among so many faces
_MOSTLY_NEW = 0.25  # a cluster with over this share of new faces is searched for again, by its template


class Seeds(NamedTuple):
    """Some faces that are to be grouped, with their neighbours. Finding those does not depend on who is who."""

    faces: pa.Table  # HITS columns
    vectors: Floats
    pairs: Pairs
    near: Filter  # that the pairs were searched with

    @classmethod
    def of(cls, searcher: Searcher, faces: pa.Table, vectors: Floats, lists: float) -> Self:
        """Search so many of the index's lists for each face."""
        near = scanning(searcher.snapshot, lists, Bars(searcher.snapshot).least_score)
        return cls(faces, vectors, neighbours_of(searcher, faces, vectors, near), near)


class Batch:
    """Clusters some faces, the seeds, together with the stored groups and the ungrouped faces that lie near them.

    Each template is summed from its faces' vectors when it is needed, so none outlives an erasure.
    """

    def __init__(self, view: View, searcher: Searcher, run: MapFunction) -> None:
        """`searcher` has the same faces as `view`."""
        self.roll = Roll(view)
        self._searcher, self._run = searcher, run
        self._bars = Bars(view.snapshot)
        self._clusters = Clusters(self._bars, view.snapshot.recipe.dimension)
        self._cluster_of: dict[Member, int] = {}  # in the order of the roll
        self._faces: list[str] = []  # one of each cluster, as it was added
        self._limits: dict[str, Limits] = {}  # by name
        self._wanted: set[Member] = set()  # new members that are stored even if they join nobody
        self._loose: set[Member] = set()  # stored members whose group counts for nothing
        self._copies: dict[str, str] = {}  # each copy's representative
        self._leads = [LEADS.empty_table()]

    def add_unsearchable(self, faces: pa.Table) -> None:
        """A rejected face is in a person only by its identity."""
        self._wanted.update(self._members(faces.filter(~nulls(faces, "identity"))))

    def group(self, given: Seeds, afresh: bool = False) -> None:
        """With `afresh`, the seeds that no user has named leave their groups first."""
        faces, vectors, pairs, near = given
        if not len(faces):
            return
        self._leads.append(leads_among(self.roll.view.snapshot, faces, pairs))
        if not afresh:
            faces, vectors, pairs = self._unsettled(faces, vectors, pairs)
        seeds, penalties = self._members(faces), self._searcher.matcher.readability.penalties(vectors)
        readable = np.isfinite(penalties).tolist()
        self._wanted.update(seed for seed, is_readable in zip(seeds, readable, strict=True) if is_readable or seed.name)
        if afresh:
            self._loose = {seed for seed in seeds if not seed.name}
            for member in self._loose:
                member.pending = True  # so that its group stays in a person only by a name
        for face in faces.select(["face_id", "copies"]).drop_null().to_pylist():
            self._copies.update((copy["face_id"], face["face_id"]) for copy in face["copies"])
        self.roll.load(faces=list(self._copies))
        for face, representative in self._copies.items():  # what a user said of a copy holds for the face
            copy, original = self.roll.live.get(face), self.roll.live[representative]
            if copy and (copy.apart or original.apart):
                copy.apart = original.apart = sorted({*(copy.apart or ()), *(original.apart or ())})
        self._add_clusters([seed.face_id for seed in seeds], vectors)
        numbers = np.array([self._cluster_of[seed] for seed in seeds], np.int64)
        self._merge(numbers, pairs)
        self._search_templates(numbers, near)
        self._keep_names_with_their_groups()

    def edit(self) -> Edit:
        self._add_clusters()
        misses = self._clusters.near_misses()
        ends = (pa.chunked_array([[self._faces[at] for at in each]], pa.string()) for each in (misses.a, misses.b))
        leads = pa.concat_tables([*self._leads, leads_of(Lead.MERGE, next(ends), next(ends), misses.scores)])
        settle(self.roll, self._partition())
        edit = self.roll.edit()
        return replace(edit, added={**edit.added, "leads": leads})

    def _unsettled(self, faces: pa.Table, vectors: Floats, pairs: Pairs) -> tuple[pa.Table, Floats, Pairs]:
        """Leave out the seeds that are already in one person with all their neighbours."""
        people = stored_people(
            self.roll.view, pa.chunked_array(faces["face_id"].chunks + pairs.found["face_id"].chunks)
        )
        own, theirs = people[: len(faces)], people[len(faces) :]
        pairs = pairs.only((own[pairs.asked] != theirs) | (theirs == 0))
        wanted = (own == 0) | ~nulls(faces, "copies")
        wanted[pairs.asked] = True
        if wanted.all():
            return faces, vectors, pairs
        return faces.filter(wanted), vectors[wanted], pairs._replace(asked=np.cumsum(wanted)[pairs.asked] - 1)

    def _members(self, faces: pa.Table) -> list[Member]:
        """The members for these faces, stored or new, with their people loaded."""
        ids, names, live = faces["face_id"].to_pylist(), faces["identity"].to_pylist(), self.roll.live
        unknown = {face: name for face, name in zip(ids, names, strict=True) if face not in live}
        self.roll.load(faces=list(unknown), names=set(filter(None, unknown.values())))
        for face, name in unknown.items():
            if face not in live:
                self.roll.add(Member(face, name))
        return [live[face] for face in ids]

    def _add_clusters(self, known: Sequence[str] = (), known_vectors: Floats | None = None) -> None:
        """Make clusters of the members that were loaded since the last call. `known` faces need no fetching."""
        groups: dict[int | Member, list[Member]] = defaultdict(list)
        added = self.roll.members[len(self._cluster_of) :]
        for member in added:
            groups[member if member in self._loose else member.group or member].append(member)
        sampled: dict[str, int] = {}  # the number of each face's cluster
        for number, members in enumerate(groups.values(), len(self._faces)):
            self._cluster_of.update(dict.fromkeys(members, number))
            ids = sorted(member.face_id for member in members if not member.deleted)  # which is a random order
            sampled.update(dict.fromkeys(ids[:SAMPLE], number))
            self._faces.append(ids[0] if ids else members[0].face_id)
        fetched, vectors = stored_faces(self._searcher, list(sampled.keys() - set(known)), self._run)
        parts = [(fetched["face_id"].to_pylist(), vectors)]
        if known_vectors is not None:
            parts.append((known, known_vectors))
        penalties = self._searcher.matcher.readability.penalties
        self._clusters.add(
            list(map(self._limits_of, groups.values())),
            (
                (np.array([sampled.get(face, -1) for face in ids], np.int64), each, penalties(each))
                for ids, each in parts
            ),
        )

    def _limits_of(self, members: list[Member]) -> Limits:
        limits = Limits()
        for member in members:
            if member.person:
                limits.people.add(member.person)
            if not member.deleted:
                limits.name = limits.name or member.name
                limits.photos.add(member.face_id[:16])
                limits.apart.update(member.apart or ())
        if limits.name:
            self._limits.setdefault(limits.name, limits).latest().join(limits)
        return limits

    def _merge(self, asked: Ints, pairs: Pairs) -> None:
        """`asked` has the cluster of each vector that the pairs were found for."""
        pairs = pairs.only(np.isfinite(pairs.penalties) & (pairs.scores >= self._bars.least_score))
        found = self._members(pairs.found)
        self._add_clusters()
        self._clusters.merge(asked[pairs.asked], np.array([self._cluster_of[each] for each in found], np.int64))

    def _search_templates(self, seeds: Ints, near: Filter) -> None:
        """Search past each new cluster's own faces, which may have been all of their nearest neighbours.

        A template also lies nearer to its person's other faces than most faces do, and so finds what they missed.
        """
        clusters = self._clusters
        root_of = clusters.roots[list(self._cluster_of.values())]
        is_new = [not member.group or member in self._loose for member in self._cluster_of]
        faces, new = (np.bincount(root_of, each, len(clusters.roots)) for each in (None, is_new))
        roots = distinct(clusters.roots[seeds])
        roots = roots[new[roots] > _MOSTLY_NEW * faces[roots]]
        sizes = clusters.sizes[roots]
        self._search_around(roots[sizes > 1], faces, near)
        # Where few faces are left alone or in pairs, they were likely missed, and can afford a far wider search.
        for small in (roots[sizes == 1], roots[sizes == 2]):
            if 0 < FEW * len(small) <= len(seeds):
                lists = near.most_lists * len(seeds) / (FEW * len(small))
                self._search_around(small, faces, replace(near, most_lists=2 * lists))

    def _search_around(self, roots: Ints, faces: np.ndarray, only: Filter) -> None:
        """Merge these clusters with what their templates find. `faces` counts the members of every cluster."""
        roots = roots[self._clusters.roots[roots] == roots]
        templates = unit(self._clusters.sums[roots])
        # Lengths are rounded up to a power of two, so that clusters of a similar size share one search.
        lengths = np.minimum(_MOST_FETCHED, 2 ** np.ceil(np.log2(faces[roots] + NEIGHBOURS)).astype(np.int64))
        found = []
        for k in np.unique(lengths).tolist():
            pairs = nearest_pairs(self._searcher, templates[lengths == k], k, only)
            found.append(pairs._replace(asked=np.flatnonzero(lengths == k)[pairs.asked]))
        if found:
            asked, tables, scores, penalties = zip(*found, strict=True)
            joined = np.concatenate(asked), pa.concat_tables(tables), np.concatenate(scores), np.concatenate(penalties)
            self._merge(roots, Pairs(*joined))

    def _keep_names_with_their_groups(self) -> None:
        """A user may have named a group through a face that is too weak to draw the loose faces back."""
        roots, went = self._clusters.roots.tolist(), defaultdict[int, Counter[int]](Counter)
        for member in self._loose:
            went[member.group][roots[self._cluster_of[member]]] += 1
        stayed = {
            member.group: number
            for member, number in self._cluster_of.items()
            if member.group in went and member not in self._loose
        }
        for group, number in stayed.items():
            ((most, count),) = went[group].most_common(1)
            if roots[number] not in went[group] and count > self._clusters.sizes[roots[number]]:
                self._clusters.join_if_allowed(number, most)

    def _partition(self) -> list[list[Member]]:
        """The clusters to store, with each copy in its representative's."""
        roots, live = self._clusters.roots.tolist(), self.roll.live
        root_of = {member: roots[number] for member, number in self._cluster_of.items()}
        for face, representative in self._copies.items():
            if live[representative] in self._wanted or live[representative].person:
                copy = live.get(face) or self.roll.add(Member(face))
                if not copy.name:
                    root_of[copy] = root_of[live[representative]]
        clusters = defaultdict(list)
        for member, root in root_of.items():
            clusters[root].append(member)
        return [each for each in clusters.values() if len(each) > 1 or each[0].person or each[0] in self._wanted]
