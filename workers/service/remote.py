"""Searching through a running query worker."""

import io
from collections.abc import Sequence
from pathlib import Path

import httpx
import numpy as np
from pydantic import ValidationError

from index.gallery.vectors import read_npy
from index.search.filters import Filter
from schemas.api import MAX_BODY, MAX_HITS, MAX_ROWS, NPY, ErrorBody
from schemas.errors import FacedexError, PhotoError
from schemas.results import QueryResult, SearchResults
from schemas.settings import Settings

_TIMEOUT = httpx.Timeout(600, connect=10)


def search_remotely(
    settings: Settings, photos: Sequence[str], vectors: Path | None, only: Filter, per_identity: bool
) -> list[QueryResult]:
    def ask(route: str, body: bytes, kind: str) -> list[QueryResult]:
        try:
            reply = client.post(
                f"{(settings.server or '').rstrip('/')}{route}", content=body, headers={"Content-Type": kind}
            )
            if reply.is_success:
                return SearchResults.model_validate_json(reply.content).results
            message = ErrorBody.model_validate_json(reply.content).error.message
            raise FacedexError(
                f"{settings.server} refused: {message}" + "\nSet FACEDEX_KEY." * (reply.status_code == 401)
            )
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise FacedexError(f"Cannot reach {settings.server}: {error}\nStart one with `facedex serve`.") from None
        except ValidationError:
            raise FacedexError(f"{settings.server} does not answer as a facedex query worker does.") from None

    key = settings.key.get_secret_value().strip()
    narrowed = {"identity": only.identities, "prefix": only.prefixes, "per_identity": per_identity}
    with httpx.Client(
        params={"k": settings.k, "fpir": settings.fpir, **narrowed},  # type: ignore[dict-item]
        headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
        timeout=_TIMEOUT,
    ) as client:
        results = []
        if vectors:
            rows = read_npy(vectors, None)
            step = min(MAX_ROWS, MAX_HITS // settings.k, MAX_BODY // (5 * rows.shape[1]))
            for at in range(0, len(rows), step):
                np.save(body := io.BytesIO(), rows[at : at + step])
                results += ask("/v1/search/vectors", body.getvalue(), NPY)
            for row, result in enumerate(results):
                result.query = f"{vectors.name}[{row}]"
        for photo in photos:
            from index.sources.photo_files import read_photo

            name, data = photo.encode(errors="backslashreplace").decode(), read_photo(photo)
            if isinstance(data, PhotoError) or not data:
                results.append(QueryResult(query=name, faces=[], error=str(data or "empty: the file has no bytes")))
            else:
                results.append(
                    ask("/v1/search", data, "application/octet-stream")[0].model_copy(update={"query": name})
                )
        return results
