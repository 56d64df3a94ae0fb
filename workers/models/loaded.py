"""The pipeline that a process keeps loaded from one task to the next."""

from functools import lru_cache

from schemas.options import Device
from schemas.settings import NodeCache
from workers.vision.packs import find_pack
from workers.vision.pipeline import Pipeline


@lru_cache(maxsize=1)
def loaded_pipeline(pack: str, device: Device, cache: NodeCache) -> Pipeline:
    return Pipeline(find_pack(pack), cache.path, device)
