"""The commands that make a pack and move a gallery to one."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from flows.api import Gallery
from flows.cli.options import DeviceFlag, GalleryFlag, Json, Model, QualityFlag
from flows.cli.output import show
from schemas.errors import FacedexError
from schemas.options import Architecture, Loss, Tune


def train(
    photos: Annotated[Path, Argument(help="A folder for each person.")],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the pack.")],
    model: Model = None,
    tune: Annotated[
        Tune | None,
        Option(
            help="A mapping after the network, its last stage too, or all of it. Default: the better of the first two."
        ),
    ] = None,
    arch: Annotated[Architecture | None, Option(help="Train this network from nothing instead.")] = None,
    loss: Annotated[Loss | None, Option(help="Default: sphereface, or arcface for a whole network.")] = None,
    scale: Annotated[float | None, Option(help="Of arcface and cosface. Default: 64.")] = None,
    margin: Annotated[float | None, Option(help="Default: the loss's paper's; 0.5 for arcface.")] = None,
    epochs: Annotated[int | None, Option(help="Default: 20 for a head, 6 for top, 4 for all, 30 for --arch.")] = None,
    hard_epochs: Annotated[int | None, Option(help="Extra epochs on the hardest faces.")] = None,
    batch: Annotated[int | None, Option(help="Default: 256 for a head, and otherwise 64.")] = None,
    rate: Annotated[float | None, Option(help="AdamW's peak learning rate.")] = None,
    validation: Annotated[float | None, Option(help="The share of people that is held out. Default: 0.25.")] = None,
    quality: QualityFlag = None,
    seed: int | None = None,
    force: Annotated[bool, Option("--force", help="Write the pack even if it is no better.")] = False,
    gallery: GalleryFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Adapt a pack to your own photos, or train a new one. It is kept only if it does better on unseen people."""
    given = dict(locals())
    from schemas.learning import TrainOptions
    from schemas.settings import Settings, from_flags

    settings = Settings.load(model=model, gallery=gallery, device=device, quality=quality)
    given["quality"] = settings.quality
    options = from_flags(TrainOptions, {name: given[name] for name in TrainOptions.model_fields})
    from flows import train as training

    summary = training.train(photos, out, options, settings, force)
    show(summary, json)
    if not summary.pack:
        raise FacedexError(
            "The result is no better on unseen people, so no pack was written. --force writes it anyway."
        )


def migrate(
    model: Annotated[str, Option(metavar="PACK", help="The pack to move to.")],
    gallery: GalleryFlag = None,
    device: DeviceFlag = None,
    json: Json = False,
) -> None:
    """Embed the gallery's faces again with another pack, keeping ids, labels and erasures."""
    show(Gallery(gallery).migrate(model, device=device), json)
