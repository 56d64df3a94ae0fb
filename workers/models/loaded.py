"""The pipeline that a process keeps loaded from one task to the next."""

from functools import lru_cache

from schemas.options import Device
from schemas.settings import Settings
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline


@lru_cache(maxsize=1)
def loaded_pipeline(pack: str, device: Device) -> Pipeline:
    return Pipeline(find_pack(pack), Settings.load().cache, device)
