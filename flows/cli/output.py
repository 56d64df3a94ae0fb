"""Printing a result as JSON or for a person."""

import re
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pydantic import BaseModel

    from schemas.results import SearchResults
    from schemas.summaries import DemoSummary, Rules

_MOST_LISTED = 50


def show(result: "BaseModel", as_json: bool) -> None:
    from schemas.results import SearchResults
    from schemas.summaries import DemoSummary, Rules

    if as_json:
        print(result.model_dump_json(ensure_ascii=True), flush=True)
        return
    if isinstance(result, SearchResults):
        lines = _search_lines(result)
    elif isinstance(result, DemoSummary):
        lines = _demo_lines(result)
    elif isinstance(result, Rules):
        lines = _rule_lines(result)
    else:
        lines = _figure_lines(result)
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines:
        # A name or path must not be able to steer the terminal or forge a line.
        text = re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], line)
        print(text.encode(encoding, "backslashreplace").decode(encoding))
    sys.stdout.flush()


def _figure_lines(result: "BaseModel") -> Iterator[str]:
    fields = sorted(result.model_dump().items(), key=lambda field: field[0].startswith("threshold"))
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
            yield from (f"  {_text(each)}" for each in value[:_MOST_LISTED])
            if len(value) > _MOST_LISTED:
                yield f"  and {len(value) - _MOST_LISTED:,} more, which --json lists"
            continue
        in_bytes = name.endswith("_bytes") and name != "code_bytes"
        yield f"{labels[name]:<{width}}  {f'{value / 1e9:,.2f} GB' if in_bytes else _text(value)}"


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


def _search_lines(results: "SearchResults") -> Iterator[str]:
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
            width = max((len(hit.identity or "-") for hit in face.hits), default=0)
            for hit in face.hits:
                verdict = "match" if hit.match else ""
                yield f"  {hit.score:6.3f}  {verdict:5}  {hit.identity or '-':<{width}}  {hit.photo}"
                yield from (f"  {'':6}  {'copy':5}  {'':<{width}}  {copy.photo}" for copy in (hit.copies or [])[:3])
            if not face.hits:
                yield "  no faces to compare with"


def _rule_lines(rules: "Rules") -> Iterator[str]:
    for rule in rules.rules:
        yield f"{rule.label or '(a name that was stored only as a hash)'} means {rule.identity}"
    if not rules.rules:
        yield "There are no rules."


def _demo_lines(summary: "DemoSummary") -> Iterator[str]:
    yield f"Ingested {summary.ingest.photos_processed} photos and indexed {summary.reindex.faces} faces."
    yield "Held-out photo      Found       Score"
    for answer in summary.answers:
        verdict = "  match" if answer.match else ""
        yield f"{answer.photo:<18}  {answer.found or '-':<10}  {answer.score:.3f}{verdict}"
    yield f"Named the right person for {summary.correct} of {summary.held_out} photos, in {summary.seconds:.0f} s."
    yield "Next: facedex ingest YOUR_PHOTOS --labels folders"
