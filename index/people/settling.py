"""Giving ids to groups, and joining groups into people by the names that users gave.

Afterwards a person has at most one name, a name has one person, and no face is in a person that it was taken out of.
An id stays with most of the faces that had it.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from index.people.roll import Member, Roll
from index.tables.job import Job
from index.tables.keys import new_id
from index.tables.view import View


@dataclass(eq=False, slots=True)
class _Group:
    members: list[Member]
    name: str | None
    id: int = 0
    person: int = 0
    home: int = 0  # the person that its id was in


def settle_labels(job: Job, labelled: Sequence[str] = ()) -> None:
    """Make people follow the labels that have changed. This compares no faces.

    Of the `labelled` faces, those that have no person yet are given one, if the gallery has people.
    """
    while True:
        job.refresh()
        view = job.view
        roll = Roll(view)
        roll.load(faces=_pending(view))
        if labelled and view.snapshot.rows("members"):
            identities = {face: name for face, name in view.identities_of(labelled).items() if name}
            roll.load(faces=list(identities), names=identities.values())
            for face in identities.keys() - roll.live.keys():
                roll.add(Member(face, identities[face]))
        if not roll.members:
            return
        settle(roll, roll.groups())
        if job.commit_grouping(roll.edit()):
            return


def settle(roll: Roll, clusters: Iterable[list[Member]]) -> None:
    """Make each cluster a group, and set its members' ids. The clusters hold all of the roll's stored members."""
    groups = [group for cluster in clusters for group in _split_by_name(cluster)]
    _give_ids(groups)
    _give_people(groups)
    became = _successors(groups)
    in_use = {group.person for group in groups}
    roll.successors = {old: new for old, new in became.items() if old not in in_use}
    for group in groups:
        if group.id != group.person and group.id in in_use:
            group.id = new_id()  # a group that leaves its person takes its own id as its person's, so that must be free
        taken_out = []
        for member in group.members:
            member.group, member.person, member.pending = group.id, group.person, False
            if member.apart and _must_leave(member, roll.successors):
                taken_out.append(member)
        elsewhere = new_id() if taken_out else 0
        for member in taken_out:
            member.group = member.person = elsewhere


def _pending(view: View) -> list[str]:
    """The faces whose names have changed since they were settled."""
    count = view.snapshot.counts.get("members.pending", 0)
    if not count:
        return []
    # Most were written since the last grouping, in small files.
    for since in (view.snapshot.grouped.covers, 0):
        parts = view.scan("members", ["face_id", "pending"], since)
        faces = [face for rows in parts for face in rows["face_id"].filter(rows["pending"]).to_pylist()]
        if len(faces) >= count:
            break
    return faces


def _split_by_name(cluster: list[Member]) -> list[_Group]:
    """One group for each name. The nameless faces stay with the name that the group had, or else the commonest."""
    named = [member for member in cluster if member.name and not member.deleted]
    if all(member.name == named[0].name for member in named):
        return [_Group(cluster, named[0].name if named else None)]
    votes = Counter(member.name for member in [each for each in named if not each.pending] or named)
    keeper = max(votes, key=lambda name: (votes[name], name))
    by_name = defaultdict(list)
    for member in cluster:
        by_name[member.name if member.name and not member.deleted else keeper].append(member)
    return [_Group(members, name) for name, members in by_name.items()]


def _give_ids(groups: list[_Group]) -> None:
    """Each stored id goes to the group that has most of its faces. Of several, a group takes its commonest."""
    claims = Counter(
        (member.group, member.person, group) for group in groups for member in group.members if member.group
    )
    taken = set()
    for (old, home, group), _ in claims.most_common():
        if not group.id and old not in taken:
            group.id, group.home = old, home
            taken.add(old)
    for group in groups:
        group.id = group.id or new_id()


def _give_people(groups: list[_Group]) -> None:
    """A name keeps its person, or else takes that of its largest group.

    A nameless group leaves a named person. It leaves a nameless one too, unless the name went by an erasure: one id
    then has to reach all that is left.
    """
    named = sorted((group for group in groups if group.name), key=lambda group: -len(group.members))
    settled = Counter(
        (group.name, member.person)
        for group in named
        for member in group.members
        if member.person and member.name and not (member.pending or member.deleted)
    )
    choices = [choice for choice, _ in settled.most_common()]
    choices += [(group.name, group.home) for group in named if group.home]
    choices += [(group.name, group.id) for group in named]
    people: dict[str | None, int] = {}
    taken = set()
    for name, person in choices:
        if name not in people and person not in taken:
            people[name] = person
            taken.add(person)
    for group in groups:
        if group.name:
            if group.name not in people:
                people[group.name] = new_id()
            group.person = people[group.name]
        elif group.home and group.home not in taken and not any(member.pending for member in group.members):
            group.person = group.home
        else:
            group.person = group.id = new_id() if group.id in taken else group.id


def _successors(groups: list[_Group]) -> dict[int, int]:
    """For each stored person, the person that has most of its faces now."""
    moves = Counter((member.person, group.person) for group in groups for member in group.members if member.person)
    return dict(move for move, _ in reversed(moves.most_common()))


def _must_leave(member: Member, successors: dict[int, int]) -> bool:
    """Whether a face is in a person that it is not. A name that puts it there was given later, and wins."""
    apart = {successors.get(person, person) for person in member.apart or ()}
    if member.name:
        apart.discard(member.person)
    member.apart = sorted(apart) or None
    return member.person in apart
