"""Printing a result as JSON or for a person."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from pydantic import BaseModel

    from schemas.results import Hit, Receipt, SearchResults
    from schemas.summaries import CleanupSummary, DemoSummary, People, Rules

_MOST_LISTED = 50


def show(result: BaseModel, as_json: bool) -> None:
    from flows.cli.sentences import ingest_lines, status_lines
    from schemas.results import Receipt, SearchResults
    from schemas.summaries import CleanupSummary, DemoSummary, IngestSummary, People, Photos, Rules, Status

    if as_json:
        print(result.model_dump_json(ensure_ascii=True), flush=True)
        return
    writers: dict[type, Callable[[Any], Iterable[str]]] = {
        SearchResults: _search_lines,
        IngestSummary: ingest_lines,
        Status: status_lines,
        DemoSummary: _demo_lines,
        Rules: _rule_lines,
        People: _people_lines,
        Photos: lambda found: (each.photo for each in found.photos),
        Receipt: _receipt_lines,
        CleanupSummary: _cleanup_lines,
    }
    lines = writers.get(type(result), _figure_lines)(result)
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        # A name or path must not be able to steer the terminal or forge a line.
        text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], line)
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _figure_lines(result: BaseModel, left_out: set[str] | None = None) -> Iterator[str]:
    fields = sorted(result.model_dump(exclude=left_out).items(), key=lambda field: field[0].startswith("threshold"))
    figures = {name: value for name, value in fields if value not in (None, {}, [])}
    labels = {name: name.removesuffix("_bytes" if name != "code_bytes" else "").replace("_", " ") for name in figures}
    width = max(map(len, labels.values()))
    for name, value in figures.items():
        if isinstance(value, dict) and isinstance(next(iter(value.values())), dict):
            yield labels[name]
            yield from (f"  {key:<{width - 2}}  {_text(each)}" for key, each in value.items())
            continue
        if isinstance(value, list):
            yield labels[name]
            yield from _first_of([f"  {_text(each)}" for each in value])
            continue
        in_bytes = name.endswith("_bytes") and name != "code_bytes"
        yield f"{labels[name]:<{width}}  {f'{value / 1e9:,.2f} GB' if in_bytes else _text(value)}"


def _first_of(lines: Sequence[str]) -> Iterator[str]:
    yield from lines[:_MOST_LISTED]
    if len(lines) > _MOST_LISTED:
        yield f"  and {len(lines) - _MOST_LISTED:,} more, which --json lists"


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, int | float):
        return f"{round(value, 4):,}"
    if isinstance(value, dict):
        return ", ".join(f"{name} {_text(each)}" for name, each in value.items() if each is not None)
    if isinstance(value, tuple):
        return " and ".join(value)
    return str(value)


def _search_lines(results: SearchResults) -> Iterator[str]:
    for result in results.results:
        if not result.faces:
            yield f"{result.query}: {result.error or 'no face found'}"
        for face in result.faces:
            where = f" face at {face.box}" if face.box else ""
            where += f" on page {face.page}" if face.page else ""
            fault = f" ({face.rejected})" if face.rejected else ""
            basis = face.threshold_basis + (", extrapolated" if face.threshold_extrapolated else "")
            verdict = (
                "too poor to match anyone" if face.unreadable else f"threshold {face.threshold:.3f} (from {basis})"
            )
            yield f"{result.query}:{where}{fault} {verdict}"
            yield from _hit_lines(face.hits)
            if face.more_matches:
                yield "  More faces match. Raise --k, or list them all with `facedex photos --like`."
            if not face.hits:
                yield "  no faces to compare with"


def _hit_lines(hits: Sequence[Hit]) -> Iterator[str]:
    """A name that comes only from the face's person is a guess, and has a question mark."""
    names = [hit.identity or (f"{hit.person_name}?" if hit.person_name else "-") for hit in hits]
    width = max(map(len, names), default=0)
    for hit, name in zip(hits, names, strict=True):
        verdict = "match" if hit.match else ""
        person = f", person {hit.person_id}" if hit.person_id else ""
        yield f"  {hit.score:6.3f}  {verdict:5}  {name:<{width}}  {hit.photo}  (face {hit.face_id}{person})"
        yield from (f"  {'':6}  {'copy':5}  {'':<{width}}  {copy.photo}" for copy in (hit.copies or [])[:3])


def _people_lines(found: People) -> Iterator[str]:
    yield f"{'Person':<16}  {'Photos':>7}  Name"
    yield from (f"{person.person_id}  {person.photos:>7,}  {person.name or '-'}" for person in found.people)
    if found.total > len(found.people):
        yield f"and {found.total - len(found.people):,} more, which --limit {found.total} lists"


def _receipt_lines(receipt: Receipt) -> Iterator[str]:
    if receipt.preview:
        yield f"This would erase {len(receipt.would_erase):,} face(s)" + (":" if receipt.would_erase else ".")
        yield from (f"  {face.face_id}  {face.identity or '-'}  {face.photo}" for face in receipt.would_erase)
        if receipt.next_command:
            yield f"To do so: {receipt.next_command}"
        return
    if receipt.may_remain:
        yield f"{receipt.may_remain:,} face(s) that were not erased may show the same person:"
        yield from _first_of(list(_hit_lines(receipt.likely_appearances)))
    if receipt.next_command:
        yield f"Check those, and then: {receipt.next_command}"
    shown_above = {"may_remain", "next_command", "preview", "likely_appearances"}
    yield from _figure_lines(receipt, shown_above)


def _cleanup_lines(summary: CleanupSummary) -> Iterator[str]:
    yield from _figure_lines(summary, {"likely_merges"})
    if summary.likely_merges:
        yield "likely merges, to look at; `facedex label --person ID --as NAME` on both merges them"
    lines = []
    for merge in summary.likely_merges:
        sides = zip(merge.people, merge.photos, strict=True)
        shown = (
            f"{person.person_id} ({person.name or '-'}, {person.photos:,} photo(s)) {photo}" for person, photo in sides
        )
        lines.append(f"  {merge.score:.3f}  {'  and  '.join(shown)}")
    yield from _first_of(lines)


def _rule_lines(rules: Rules) -> Iterator[str]:
    for rule in rules.rules:
        yield f"{rule.label or '(a name that was stored only as a hash)'} means {rule.identity}"
    if not rules.rules:
        yield "There are no rules."


def _demo_lines(summary: DemoSummary) -> Iterator[str]:
    yield f"Ingested {summary.ingest.photos_processed} photos and indexed {summary.reindex.faces} faces."
    yield f"Grouped them into {summary.people} people, and labelled one face of each ({summary.faces_labelled} in all)."
    yield "Held-out photo      Found       Score"
    for answer in summary.answers:
        verdict = "  match" if answer.match else ""
        yield f"{answer.photo:<18}  {answer.found or '-':<10}  {answer.score:.3f}{verdict}"
    yield f"Named the right person for {summary.correct} of {summary.held_out} photos, in {summary.seconds:.0f} s."
    yield "Next: facedex ingest YOUR_PHOTOS, and then facedex people"
