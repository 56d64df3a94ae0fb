"""The Python interface: one method for each command that works on a gallery. The commands call these too.

Each method imports what it needs when it runs, so that `import facedex` and `facedex --help` are quick.
"""

import os
from collections.abc import Sequence
from datetime import date, timedelta
from functools import cached_property
from typing import TYPE_CHECKING, Any, overload

from schemas.errors import UsageError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

    from schemas.results import Comparison, Receipt, SearchResults
    from schemas.settings import Settings
    from schemas.summaries import (
        CheckSummary,
        CleanupSummary,
        ExportSummary,
        GroupSummary,
        ImportSummary,
        IngestSummary,
        LabelSummary,
        MigrateSummary,
        People,
        Photos,
        Plan,
        ReindexSummary,
        Rules,
        Status,
    )
    from workers.service.session import Session

Location = str | os.PathLike[str]  # a path, or s3://bucket/key
Photo = Location | bytes
Duration = str | timedelta


class Gallery:
    """A gallery in a folder or on S3. Every method sees the newest commit, and may be called from several threads.

    `settings` are the FACEDEX_* variables by their lower-case names, such as `cache` or `fpir`. A method's keyword
    beats a setting, which beats the variable. Expected failures are raised as `FacedexError`.
    """

    def __init__(self, location: Location | None = None, **settings: Any) -> None:
        place = _text(location)
        if place and "://" not in place:  # so that it stays the same gallery if the working folder changes
            place = os.path.abspath(os.path.expanduser(place))
        self._given = {"gallery": place, **settings}
        self._settings()  # so that a wrong one shows at once

    def ingest(
        self,
        source: Location,
        *,
        model: Location | None = None,
        labels: Location | None = None,
        quality: str | None = None,
        min_face: int | None = None,
        device: str | None = None,
        allow_deletions: bool | None = None,
    ) -> IngestSummary:
        """Add the new and changed photos under a folder or an S3 prefix, and take out those that are gone."""
        from flows.ingest import ingest

        flags = {"quality": quality, "min_face": min_face, "device": device, "allow_deletions": allow_deletions}
        return ingest(os.fspath(source), self._settings(model=model, labels=labels, **flags))

    def import_(self, file: Location, *, model: Location | None = None) -> ImportSummary:
        """Add the vectors of a Parquet file, or of those in a folder or under an S3 prefix."""
        from flows.import_vectors import import_vectors

        return import_vectors(os.fspath(file), self._settings(model=model))

    @overload
    def reindex(self, *, full: bool = False, shard_size: int | None = None) -> ReindexSummary: ...

    @overload
    def reindex(self, *, plan: int, shard_size: int | None = None) -> Plan: ...

    def reindex(
        self, *, full: bool = False, shard_size: int | None = None, plan: int | None = None
    ) -> ReindexSummary | Plan:
        """Build and publish a release of the index. With `plan`, only give the sizing for that many faces."""
        settings = self._settings(shard_size=shard_size)
        if plan is not None:
            from workers.service.plans import sizing

            return sizing(plan, settings)
        from flows.reindex import reindex

        return reindex(settings, full)

    def group(self, *, full: bool = False) -> GroupSummary:
        """Group new faces into people, or with `full` all faces afresh. Ingest, import and cleanup do the former."""
        from flows.group import group

        return group(self._settings(), full)

    def people(self, *, limit: int | None = None, unnamed: bool = False) -> People:
        """List people, most photographed first."""
        from workers.service.browsing import people

        return people(self._settings(), limit, unnamed)

    def photos(
        self,
        *,
        person: str | Sequence[str] | None = None,
        like: Photo | Sequence[Photo] | None = None,
        after: str | date | None = None,
        before: str | date | None = None,
        prefix: Location | None = None,
        fpir: float | None = None,
        model: Location | None = None,
        device: str | None = None,
    ) -> Photos:
        """Every photo that shows all of these people, from the start of `after` up to the start of `before`."""
        from workers.service import browsing

        settings = self._settings(fpir=fpir, model=model, device=device)
        found = browsing.faces_like(self._session, settings, _probes(like)) if like else []
        return browsing.photos(browsing.newest(settings), _several(person), found, after, before, _text(prefix) or "")

    def search(
        self,
        *photos: Photo,
        vectors: Location | ArrayLike | None = None,
        k: int | None = None,
        fpir: float | None = None,
        identity: str | Sequence[str] | None = None,
        prefix: Location | None = None,
        per_identity: bool = False,
        server: str | None = None,
        model: Location | None = None,
        device: str | None = None,
    ) -> SearchResults:
        """Find the nearest faces for each face in the photos, or for each row of an array or an .npy file."""
        from workers.service import searching

        if bool(photos) == (vectors is not None):
            raise UsageError("Give either photos or --vectors FILE.npy.")
        settings = self._settings(k=k, fpir=fpir, server=server, model=model, device=device)
        only = searching.filter_of(_several(identity), _several(_text(prefix)))
        asked = searching.Asked(settings.k, settings.fpir, only, per_identity)
        # FACEDEX_SERVER gives way to a gallery that was named.
        if server or self._given.get("server") or (settings.server and not self._given["gallery"]):
            from workers.service.remote import search_remotely

            return search_remotely(settings, _photos(photos), vectors, asked)
        return searching.search(self._session, settings, _photos(photos), vectors, asked)

    def compare(
        self, a: Photo, b: Photo, *, fmr: float | None = None, model: Location | None = None, device: str | None = None
    ) -> Comparison:
        """Say whether the main faces of two photos are the same person. With `model`, the gallery need not exist."""
        from workers.service.searching import compare

        return compare(self._session, self._settings(fmr=fmr, model=model, device=device), _photos((a, b)))

    def status(self, *, fpir: float | None = None) -> Status:
        """Counts, the model, the index and the match threshold."""
        from workers.service.inspecting import status

        return status(self._settings(fpir=fpir))

    def export(self, file: Location, *, photos: bool = False, person: str | None = None) -> ExportSummary:
        """Write the live faces, or the photos, to a Parquet file or a folder of them: all, or one person's."""
        from workers.service.inspecting import export

        return export(self._settings(), "photos" if photos else "faces", os.fspath(file), person)

    def check(self) -> CheckSummary:
        """Verify every file against the log. Problems are listed in the result, and not raised."""
        from workers.service.inspecting import check

        return check(self._settings())

    @overload
    def label(
        self,
        *,
        as_: str,
        face: str | Sequence[str] | None = None,
        identity: str | None = None,
        person: str | None = None,
        yes: bool = False,
    ) -> LabelSummary: ...

    @overload
    def label(
        self, *, not_: str, face: str | Sequence[str] | None = None, person: str | None = None
    ) -> LabelSummary: ...

    @overload
    def label(self, *, rules: bool = False, forget: str | None = None) -> Rules: ...

    def label(
        self,
        *,
        as_: str | None = None,
        face: str | Sequence[str] | None = None,
        identity: str | None = None,
        person: str | None = None,
        not_: str | None = None,
        yes: bool = False,
        rules: bool = False,
        forget: str | None = None,
    ) -> LabelSummary | Rules:
        """Name faces or a person, take faces out of a person, rename an identity, or manage the rules of renames."""
        from workers.service import labelling

        if sum(map(bool, (face, identity, person, rules, forget))) != 1:
            raise UsageError("Give either --face ID, --person WHO, --identity OLD, --rules or --forget OLD.")
        if not_ is not None:
            if not (face or person) or as_ is not None:
                raise UsageError("--not WHO goes with --face or --person, in place of --as.")
            return labelling.take_out_of_person(self._settings(), _several(face), person, not_)
        if (as_ is None) != bool(rules or forget):
            raise UsageError("--as NAME goes with --face, --person or --identity, and each of those needs it.")
        if as_ is None:
            return labelling.forget(self._settings(), forget) if forget else labelling.rules(self._settings())
        if identity:
            return labelling.rename(self._settings(), identity, as_, yes)
        if person:
            return labelling.name_whole_person(self._settings(), person, as_, yes)
        return labelling.name_faces(self._settings(), _several(face), as_)

    def erase(
        self,
        *,
        identity: str | None = None,
        photo: Location | None = None,
        face: str | Sequence[str] | None = None,
        person: str | None = None,
        like: Photo | Sequence[Photo] | None = None,
        yes: bool = False,
        dry_run: bool = False,
        fpir: float | None = None,
        model: Location | None = None,
        device: str | None = None,
    ) -> Receipt:
        """Remove faces from answers now, and for good. Without `yes`, `person` and `like` only preview."""
        if sum(map(bool, (identity, photo, face, person, like))) != 1:
            raise UsageError("Give one of --person, --identity, --photo, --face and --like.")
        from workers.service.erasing import Request, erase_here

        request = Request(identity, _text(photo), _several(face), person, _probes(like), yes, dry_run)
        return erase_here(self._session, self._settings(fpir=fpir, model=model, device=device), request)

    def cleanup(
        self,
        *,
        dry_run: bool = False,
        unseen_for: Duration | None = None,
        grace: Duration | None = None,
        yes: bool = False,
    ) -> CleanupSummary:
        """Fold duplicates, review labels, purge erased and replaced faces, and delete unused files."""
        from flows.cleanup import cleanup

        return cleanup(self._settings(unseen_for=unseen_for, grace=grace), dry_run, yes)

    def migrate(self, model: Location, *, device: str | None = None) -> MigrateSummary:
        """Embed the gallery's faces again with another pack, keeping ids, labels and erasures."""
        from flows.migrate import migrate

        summary = migrate(os.fspath(model), self._settings(device=device))
        if self._given.get("model"):  # it said where the old pack is
            self._given["model"] = model
        return summary

    def _settings(self, **keywords: Any) -> Settings:
        from schemas.settings import Settings

        given = self._given | {name: value for name, value in keywords.items() if value is not None}
        return Settings.load(**{name: _text(value) for name, value in given.items()})

    @cached_property
    def _session(self) -> Session:
        from workers.service.session import Session

        return Session()


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _several(values: str | Sequence[str] | None) -> list[str]:
    return [values] if isinstance(values, str) else list(values or ())


def _photos(photos: Sequence[Photo]) -> list[str | bytes]:
    if not all(isinstance(photo, str | os.PathLike | bytes) for photo in photos):
        raise UsageError("A photo is a path or bytes. Give several as separate arguments.")
    return list(map(_text, photos))


def _probes(like: Photo | Sequence[Photo] | None) -> list[str | bytes]:
    return _photos([like] if isinstance(like, str | os.PathLike | bytes) else like or ())
