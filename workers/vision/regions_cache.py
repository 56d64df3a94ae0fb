"""Where a machine keeps each pack's poor regions. Reading them loads no network or image library."""

from pathlib import Path

from schemas.readability import PoorRegions, Readability

_METHOD = 2  # raise this when poor_regions.py changes its results, so that machines measure again


def regions_file(fingerprint: str, cache: Path) -> Path:
    return cache / "readability" / f"{fingerprint}-{_METHOD}.npz"


def read_regions(path: Path) -> PoorRegions:
    regions = Readability.from_bytes(path.read_bytes()).pack
    assert regions
    return regions
