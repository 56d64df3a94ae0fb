"""Searching and comparing."""

import os
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from index.gallery.audit import audit_command, matched
from index.gallery.metadata import metadata_of
from index.gallery.vectors import read_npy, rows_of_vectors
from index.matching.calibration import matcher_for
from index.objects.opening import open_gallery
from index.people.finding import require_identities
from index.people.listing import require_prefix
from index.search.filters import Filter
from index.sources.labels import identity_name
from index.sources.source import spellings
from index.tables.view import View
from schemas.arrays import Floats
from schemas.errors import InputError
from schemas.results import Comparison, FaceResult, QueryResult, SearchResults
from schemas.settings import Settings
from schemas.snapshot import Snapshot
from workers.models.gallery_pack import snapshot_or_blank
from workers.service.session import Session

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    GivenVectors = str | os.PathLike[str] | ArrayLike

Audit = Callable[[Iterable[str]], None]  # takes the ids of the faces that were matched or erased


class Asked(NamedTuple):
    """How to search: the arguments of `Searcher.search` that follow the probes."""

    k: int
    fpir: float
    only: Filter
    per_identity: bool = False


def filter_of(identities: Sequence[str], prefixes: Sequence[str]) -> Filter:
    """From names and paths as a user gives them."""
    paths = (spelling for prefix in prefixes for spelling in stored_spellings(prefix))
    return Filter(tuple(map(identity_name, identities)), tuple(dict.fromkeys(paths)))


def stored_spellings(path: str) -> tuple[str, ...]:
    """The ways in which the gallery may hold this path, such as with its links resolved."""
    return (path,) if "\0" in path else spellings(path)  # the system refuses to look at a path with a NUL


def search(
    session: Session, settings: Settings, photos: Sequence[str | bytes], vectors: GivenVectors | None, asked: Asked
) -> SearchResults:
    """Search the gallery's newest snapshot from this process, for the photos or else the vectors."""
    view = View.latest(open_gallery(settings))
    with session.searcher(view, settings) as searcher:
        if vectors is not None:
            name, probes = given_vectors(vectors, view.snapshot.recipe.dimension)
            results = vector_results(name, searcher.search(probes, *asked))
        else:
            from workers.service.probes import photo_results, vectors_in  # loads the image libraries

            found = session.reader(view.snapshot.recipe, settings).read(photos)
            probes = vectors_in(found, view.snapshot.recipe.dimension)
            results = photo_results(names_of(photos), found, searcher.search(probes, *asked))
    answers = [face for result in results for face in result.faces]
    require_known(view, asked.only, answers)
    if asked.per_identity:
        add_metadata(view, answers)
    audit_command(view.objects, "search", matched(answers))
    return SearchResults(results=results)


def require_known(view: View, only: Filter, answers: Sequence[FaceResult]) -> None:
    """Raise for a name or prefix that the gallery lacks, so that a typing mistake does not pass for "no match".

    A hit shows that its name and prefix exist, so most searches need no look-up.
    """
    if only.identities:
        shown = {hit.identity for answer in answers for hit in answer.hits}
        require_identities(view, [name for name in only.identities if name not in shown])
    if only.prefixes and not any(answer.hits for answer in answers):
        require_prefix(view, only.prefixes)


def add_metadata(view: View, answers: Sequence[FaceResult]) -> None:
    """Give each hit the metadata of its identity, or else of its person's name."""
    named = [(hit, name) for answer in answers for hit in answer.hits if (name := hit.identity or hit.person_name)]
    stored = metadata_of(view, {name for _, name in named})
    for hit, name in named:
        hit.metadata = stored.get(name)


def main_vectors(session: Session, settings: Settings, snapshot: Snapshot, photos: Sequence[str | bytes]) -> Floats:
    """The vector of each photo's main face."""
    from workers.service.probes import main_vector

    found = session.reader(snapshot.recipe, settings).read(photos)
    return np.stack(list(map(main_vector, names_of(photos), found, strict=True)))


def vector_results(name: str, answers: Sequence[FaceResult], first: int = 0) -> list[QueryResult]:
    return [QueryResult(query=f"{name}[{row}]", faces=[answer]) for row, answer in enumerate(answers, first)]


def given_vectors(vectors: GivenVectors, dimension: int | None) -> tuple[str, Floats]:
    """A name for the results, and the unit vectors of an .npy file or an array."""
    if isinstance(vectors, str | os.PathLike):
        return Path(vectors).name, read_npy(Path(vectors), dimension)
    try:
        values = np.asarray(vectors)
    except ValueError:
        raise InputError("The vectors are not all of one length.") from None
    return "vectors", rows_of_vectors(values, dimension, "The array")


def names_of(photos: Sequence[str | bytes]) -> list[str]:
    """What results and messages call each photo."""
    return [
        photo.encode(errors="backslashreplace").decode() if isinstance(photo, str) else f"photos[{number}]"
        for number, photo in enumerate(photos)
    ]


def compare(session: Session, settings: Settings, photos: Sequence[str | bytes]) -> Comparison:
    """1:1 on two photos, with the gallery's threshold if it has the pack that is asked for."""
    from workers.service.probes import compare_photos

    snapshot = snapshot_or_blank(settings)
    reader = session.reader(snapshot.recipe, settings)
    matcher = matcher_for(View(open_gallery(settings), snapshot), reader.poor_regions)
    return compare_photos(names_of(photos), reader.read(photos), matcher, settings.fmr)
