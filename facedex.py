"""1:N face search over an organisation's own photos. docs/python.md describes this interface."""

import importlib.util
from pathlib import Path

# facedex's packages have common names. Python would quietly take the caller's own in their place.
for _name in ("schemas", "index", "workers", "flows"):
    _spec = importlib.util.find_spec(_name)
    if _spec and Path(_spec.origin or "").resolve() != Path(__file__).resolve().with_name(_name) / "__init__.py":
        _place = _spec.origin or next(iter(_spec.submodule_search_locations or ()), _name)
        raise ImportError(
            f"{_place} shadows facedex's own package `{_name}`. Rename it, or move it into a package of yours."
        )

from flows.api import Gallery  # noqa: E402
from schemas.errors import FacedexError  # noqa: E402

__all__ = ["FacedexError", "Gallery"]
