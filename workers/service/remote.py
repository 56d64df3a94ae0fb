"""Searching through a running query worker."""

import io
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import httpx
import numpy as np
from pydantic import ValidationError

from index.sources.photo_files import read_photo
from schemas.api import MAX_BODY, MAX_HITS, MAX_ROWS, NPY, ErrorBody
from schemas.arrays import Floats
from schemas.errors import FacedexError, PhotoError
from schemas.results import FaceResult, QueryResult, SearchResults
from schemas.settings import Settings
from workers.service.searching import Asked, given_vectors, names_of, vector_results

if TYPE_CHECKING:
    from workers.service.searching import GivenVectors

_TIMEOUT = httpx.Timeout(600, connect=10)


def search_remotely(
    settings: Settings, photos: Sequence[str | bytes], vectors: GivenVectors | None, asked: Asked
) -> SearchResults:
    """Ask the query worker at `settings.server`, which also writes the audit rows."""
    key = settings.key.get_secret_value().strip()
    narrowed = {"identity": asked.only.identities, "prefix": asked.only.prefixes, "per_identity": asked.per_identity}
    with httpx.Client(
        params={"k": asked.k, "fpir": asked.fpir, **narrowed},  # type: ignore[dict-item]
        headers={b"Authorization": f"Bearer {key}".encode()} if key else {},
        timeout=_TIMEOUT,
    ) as client:
        worker = _Worker(client, settings.server or "")
        if vectors is not None:
            name, rows = given_vectors(vectors, None)
            return SearchResults(results=vector_results(name, worker.search_vectors(rows, asked.k)))
        return SearchResults(results=list(map(worker.search_photo, names_of(photos), photos, strict=True)))


@dataclass(frozen=True)
class _Worker:
    client: httpx.Client
    url: str

    def search_vectors(self, rows: Floats, k: int) -> list[FaceResult]:
        """In as many requests as the worker's limits make it take."""
        step = min(MAX_ROWS, MAX_HITS // k, MAX_BODY // (5 * rows.shape[1]))
        answers = []
        for first in range(0, len(rows), step):
            np.save(body := io.BytesIO(), rows[first : first + step])
            answers += [result.faces[0] for result in self._ask("/v1/search/vectors", body.getvalue(), NPY)]
        return answers

    def search_photo(self, name: str, photo: str | bytes) -> QueryResult:
        data = read_photo(photo) if isinstance(photo, str) else photo
        if isinstance(data, PhotoError) or not data:
            return QueryResult(query=name, faces=[], error=str(data or "empty: the file has no bytes"))
        (result,) = self._ask("/v1/search", data, "application/octet-stream")
        return result.model_copy(update={"query": name})

    def _ask(self, route: str, body: bytes, kind: str) -> list[QueryResult]:
        try:
            reply = self.client.post(f"{self.url.rstrip('/')}{route}", content=body, headers={"Content-Type": kind})
            if reply.is_success:
                return SearchResults.model_validate_json(reply.content).results
            message = ErrorBody.model_validate_json(reply.content).error.message
            advice = "\nSet FACEDEX_KEY." if reply.status_code == 401 else ""
            raise FacedexError(f"{self.url} refused: {message}{advice}")
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise FacedexError(f"Cannot reach {self.url}: {error}\nStart one with `facedex serve`.") from None
        except ValidationError:
            raise FacedexError(f"{self.url} does not answer as a facedex query worker does.") from None
