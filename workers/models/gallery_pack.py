"""Matching packs with galleries, so that two models' vectors never mix."""

import logging
import os

from index.log.commits import Log
from index.objects.interface import Objects
from index.objects.opening import open_gallery
from index.tables.job import Job
from schemas.errors import ModelError
from schemas.log import Change, Model, Recipe
from schemas.options import Device, Quality
from schemas.privacy import cluster_address
from schemas.readability import PoorRegions
from schemas.settings import Settings
from schemas.snapshot import Snapshot
from workers.vision.devices import chosen_device
from workers.vision.packs import DEFAULT_PACK, Pack, find_pack
from workers.vision.regions_cache import read_regions, regions_file

logger = logging.getLogger(__name__)


def ensure_gallery(objects: Objects, settings: Settings, imported_dimension: int | None = None) -> Recipe:
    """Check the settings against a gallery, which is made first if there is none.

    `imported_dimension` is set when vectors are coming instead of photos; those need no pack.
    """
    if settings.device is Device.CUDA and not cluster_address():
        chosen_device(settings.device)
    log = Log(objects)
    recipe = (log.latest() or log.create(_first_recipe(settings, imported_dimension))).recipe
    if settings.model or (recipe.model is None and not imported_dimension):
        gallery_pack(recipe, settings.model)
    return recipe


def adopt_settings(job: Job, settings: Settings) -> None:
    """Make the quality level, smallest face and pack location that were asked for the gallery's own."""

    def prepare(head: Snapshot) -> Change | None:
        asked = {"quality": settings.quality, "min_face": settings.min_face, "model": model}
        recipe = head.recipe.model_copy(update={name: value for name, value in asked.items() if value})
        return Change(recipe=recipe) if recipe != head.recipe else None

    model = model_of(gallery_pack(job.head.recipe, settings.model)) if settings.model else None
    job.publish(prepare)
    job.refresh()


def gallery_pack(recipe: Recipe, location: str | None) -> Pack:
    """The gallery's pack, found where `--model` says or else where it was first found."""
    if recipe.model is None:
        raise ModelError(
            "This gallery's vectors were imported without --model, so it takes and answers vectors only.\n"
            "For photos, import them into a new gallery with the --model that made them."
        )
    try:
        pack = find_pack(location or recipe.model.location)
    except ModelError:
        if location or "/" not in recipe.model.location:
            raise
        raise ModelError(
            f"The gallery's pack is no longer at {recipe.model.location}. Say where it is with --model."
        ) from None
    if pack.fingerprint() != recipe.model.fingerprint:
        raise ModelError(
            f"This gallery was made with the model {recipe.model.name}, and {pack.location} has other weights.\n"
            "Their vectors cannot be compared: use the gallery's model, or change it with `facedex migrate`."
        )
    return pack


def snapshot_or_blank(settings: Settings) -> Snapshot:
    """The gallery's snapshot if it has the pack that is asked for, and otherwise an empty snapshot with that pack."""
    log = Log(open_gallery(settings))
    snapshot = log.require() if "gallery" in settings.model_fields_set and not settings.model else log.latest()
    if snapshot and snapshot.recipe.model and not settings.model:
        return snapshot
    model = model_of(find_pack(settings.model or DEFAULT_PACK))
    if snapshot and snapshot.recipe.model and snapshot.recipe.model.fingerprint == model.fingerprint:
        return snapshot
    return Snapshot(recipe=Recipe(model=model, dimension=0))


def missing_regions(snapshot: Snapshot, settings: Settings) -> PoorRegions | None:
    """The poor regions of the gallery's pack, if the gallery has not stored them yet."""
    stored = snapshot.calibration and snapshot.calibration.knows_pack
    return None if stored else pack_regions(snapshot, settings)


def pack_regions(snapshot: Snapshot, settings: Settings) -> PoorRegions | None:
    """Where in vector space the gallery's pack puts faces that it cannot read. None if the gallery has no pack."""
    if not snapshot.fingerprint:
        return None
    path = regions_file(snapshot.fingerprint, settings.cache)
    if path.exists():
        return read_regions(path)
    from workers.vision.pipeline import Pipeline

    try:
        pack = gallery_pack(snapshot.recipe, settings.model)
        return Pipeline(pack, settings.cache, Device.CPU, os.cpu_count() or 1).poor_regions
    except ModelError as error:  # a machine that handles only vectors need not have the pack
        logger.warning("Without the pack, poor faces are recognised from the gallery's vectors alone. %s", error)
        return None


def model_of(pack: Pack) -> Model:
    return Model(
        name=pack.name,
        location=pack.location,
        layout=pack.layout,
        fingerprint=pack.fingerprint(),
        strangers=pack.strangers,
    )


def _first_recipe(settings: Settings, imported_dimension: int | None) -> Recipe:
    if imported_dimension and not settings.model:
        return Recipe(dimension=imported_dimension)
    from workers.vision.pipeline import Pipeline

    pack = find_pack(settings.model or DEFAULT_PACK)
    # Loading proves the pack, and does its downloads, conversions and measuring, before anything is stored.
    pipeline = Pipeline(pack, settings.cache, Device.CPU, os.cpu_count() or 1)
    dimension = pipeline.poor_regions.weights.shape[1]
    if imported_dimension not in (None, dimension):
        raise ModelError(
            f"The file's vectors have the dimension {imported_dimension}, and {pack.name} makes {dimension}."
        )
    return Recipe(
        model=model_of(pack),
        dimension=dimension,
        quality=settings.quality or Quality.STANDARD,
        min_face=settings.min_face,
    )
