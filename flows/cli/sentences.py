"""An ingest's summary and a gallery's status in sentences: what happened first, and what to do next last."""

from collections.abc import Iterator, Mapping

from schemas.options import Failure, PhotoStatus, Rejection
from schemas.summaries import IngestSummary, Status

_REJECTIONS: dict[str, str] = {
    Rejection.TOO_SMALL: "too small",
    Rejection.BLURRY: "blurred",
    Rejection.EXTREME_POSE: "turned away",
    Rejection.BAD_EXPOSURE: "too dark or bright",
    Rejection.LOW_CONFIDENCE: "perhaps not a face",
    Rejection.CUT_OFF: "cut off",
    Rejection.UNREADABLE: "covered or damaged",
    Rejection.TOO_MANY_FACES: "past the most for one photo",
}
_FAILURES: dict[str, str] = {
    Failure.EMPTY: "empty",
    Failure.NOT_AN_IMAGE: "in no known format",
    Failure.CORRUPT: "damaged",
    Failure.TOO_LARGE: "too large",
    Failure.BAD_NAME: "with an invalid name",
    Failure.UNREADABLE: "out of reach",
    Failure.ARCHIVED: "in cold storage",
    Failure.CRASHED: "crashed or hung the reader",
}
_SKIPS = {
    "camera_raw": "camera raw",
    "gallery": "of a gallery",
    "other_file": "of other kinds",
    "outside_source": "outside the source",
    "unreadable_folder": "unreadable folder(s)",
}
_MOST_NAMED = 10


def ingest_lines(summary: IngestSummary) -> Iterator[str]:
    if summary.photos_processed:
        yield (
            f"Added {_count(summary.faces_accepted, 'face')} from "
            f"{_count(summary.photos_processed, 'new or changed photo')}, in {summary.seconds:,.0f} s."
        )
    else:
        yield f"Found no new or changed photo among {summary.photos_seen:,}."
    yield from _figures(
        ("Photos unchanged", summary.photos_processed and summary.photos_unchanged),
        ("Photos moved", summary.photos_moved),
        ("Photos relabelled", summary.photos_relabelled),
        ("Photos taken out, since they are gone", summary.photos_deleted),
        ("Faces kept out, since they were erased", summary.faces_erased_before),
        ("Labels that fit no photo or face", summary.labels_unmatched),
    )
    yield from _left_out(summary.photos_without_faces, summary.failures, summary.rejections)
    yield from _by_reason("Files skipped", summary.files_skipped, _SKIPS)
    yield from _named("Photos whose face regions are damaged", summary.regions_unreadable)
    if summary.deletions_withheld:
        yield summary.deletions_withheld
    if summary.gpu_unused:
        yield f"A GPU was not used: {summary.gpu_unused}"
    if summary.photos_failed:
        yield "Next: `facedex export photos.parquet --photos` gives each photo's error, and so does the console."
    elif summary.faces_accepted:
        yield "Next: `facedex search PHOTO`, `facedex people`, or `facedex serve` for the console."


def status_lines(status: Status) -> Iterator[str]:
    about = "about " if status.identities_estimated else ""
    yield (
        f"{status.gallery} holds {_count(status.faces, 'face')} from {_count(status.photos, 'photo')}, "
        f"with {about}{_count(status.identities, 'name')}."
    )
    basis = status.threshold_basis + (", extrapolated" if status.threshold_extrapolated else "")
    yield (
        f"A match needs a score of {status.threshold:.3f} (from {basis}), "
        f"which about {100 * status.fpir:g}% of strangers reach."
    )
    if status.true_match_rate is not None:
        yield f"About {status.true_match_rate:.0%} of searches for a named person find them."
    if status.recall is not None:
        matches = "" if status.match_recall is None else f", and {status.match_recall:.1%} of its matches"
        yield f"The index finds {status.recall:.1%} of exact search's best hits{matches}."
    yield f"  Model: {status.model or 'none'}, {status.dimension} dimensions, with the {status.quality} quality filter"
    yield from _figures(
        ("Faces that are copies of another", status.duplicate_faces),
        ("Deleted photos that can still come back", status.deleted_photos),
    )
    yield from _left_out(status.photos_by_status.get(PhotoStatus.NO_FACE, 0), status.failures, status.rejections)
    yield from _named("Sources that have vanished", status.vanished_sources)
    if not status.erasures_purged:
        yield "Next: `facedex cleanup`, to purge the last traces of erased faces. They are out of every answer already."
    elif not status.photos:
        yield "Next: `facedex ingest PHOTOS`."


def _left_out(without_faces: int, failures: Mapping[str, int], rejections: Mapping[str, int]) -> Iterator[str]:
    yield from _figures(("Photos with no face", without_faces))
    yield from _by_reason("Photos that could not be read", failures, _FAILURES)
    yield from _by_reason("Faces too poor to keep", rejections, _REJECTIONS)


def _figures(*figures: tuple[str, int]) -> Iterator[str]:
    return (f"  {label}: {number:,}" for label, number in figures if number)


def _by_reason(label: str, counts: Mapping[str, int], words: Mapping[str, str]) -> Iterator[str]:
    if counts:
        ordered = sorted(counts.items(), key=lambda each: -each[1])
        reasons = ", ".join(f"{number:,} {words.get(reason, reason)}" for reason, number in ordered)
        yield f"  {label}: {sum(counts.values()):,} ({reasons})"


def _named(label: str, names: list[str]) -> Iterator[str]:
    yield from _figures((label, len(names)))
    yield from (f"    {name}" for name in names[:_MOST_NAMED])
    if len(names) > _MOST_NAMED:
        yield "    and more, which --json lists"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
