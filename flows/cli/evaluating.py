"""The commands that measure a pack."""

from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option, Typer

from flows.cli.help import Command, Group
from flows.cli.options import DeviceFlag, GalleryFlag, Json, Model
from flows.cli.output import show
from schemas.options import Device

if TYPE_CHECKING:
    from pydantic import BaseModel

    from workers.learning.protocols import Evaluator
    from workers.learning.report import Findings

app = Typer(help="Measure a pack's accuracy on labelled photos.", cls=Group, no_args_is_help=True)

Report = Annotated[Path | None, Option(metavar="FILE.html", help="Also write curves and the worst mistakes.")]


@app.command(cls=Command)
def pairs(
    photos: Annotated[Path, Argument(help="The folder that the list's paths start from.")],
    pair_list: Annotated[Path, Argument(metavar="PAIRS.txt", help="LFW's pairs.txt, or lines of A B 0|1.")],
    model: Model = None,
    report: Report = None,
    gallery: GalleryFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """1:1 accuracy by the LFW protocol."""
    from workers.learning.pair_list import read_pairs

    listed, folds = read_pairs(pair_list, photos.absolute())
    _evaluate(lambda evaluator: evaluator.pairs(listed, folds), photos, model, gallery, device, report, json)


@app.command(cls=Command)
def identify(
    photos: Annotated[Path, Argument(help="A folder for each person.")],
    distractors: Annotated[
        str | None, Option(metavar="N|DIR", help="How many, or a folder of them. Default: the people with one photo.")
    ] = None,
    drop_mates: Annotated[
        bool, Option("--drop-mates", help="Drop distractors who are really a probe's person.")
    ] = False,
    model: Model = None,
    report: Report = None,
    gallery: GalleryFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Open-set 1:N accuracy among distractors."""
    crowd = None if not distractors else int(distractors) if distractors.isdecimal() else Path(distractors).absolute()
    _evaluate(
        lambda evaluator: evaluator.identify(photos.absolute(), crowd, drop_mates),
        photos,
        model,
        gallery,
        device,
        report,
        json,
    )


def _evaluate(
    protocol: Callable[[Evaluator], tuple[BaseModel, Findings]],
    photos: Path,
    model: str | None,
    gallery: str | None,
    device: Device | None,
    report: Path | None,
    json: bool,
) -> None:
    from flows.evaluate import evaluator_for
    from schemas.settings import Settings
    from workers.learning.report import write_report

    with evaluator_for(Settings.load(model=model, gallery=gallery, device=device)) as evaluator:
        scores, findings = protocol(evaluator)
    show(scores, json)
    if report:
        write_report(report, f"{Path(evaluator.model).name} on {photos.resolve().name}", scores, findings)
