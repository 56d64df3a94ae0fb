"""Who may use the query worker."""

import hashlib
import hmac
import ipaddress

from starlette.datastructures import Headers
from starlette.exceptions import HTTPException

from schemas.api import Caller
from schemas.errors import UsageError
from schemas.settings import Settings


class Access:
    def __init__(self, settings: Settings) -> None:
        self._keys: list[tuple[bytes, Caller]] = []
        for role, keys in (("search", settings.search_keys), ("admin", settings.admin_keys)):
            for number, key in enumerate(filter(None, map(str.strip, keys.get_secret_value().split(","))), 1):
                name, colon, _ = key.partition(":")
                self._keys.append(
                    (_digest(key.encode()), Caller(name=name if colon else f"{role}-{number}", admin=role == "admin"))
                )
        if not self._keys and not is_loopback(settings.host):
            raise UsageError(
                f"Anyone who reaches {settings.host} could search and erase faces.\n"
                "Set FACEDEX_SEARCH_KEYS and FACEDEX_ADMIN_KEYS, or leave out --host."
            )

    def admit(self, headers: Headers, guarded: bool, changes: bool) -> Caller:
        """`guarded` is false for the pages and probes, which hold nothing of the gallery."""
        if not self._keys:
            _require_local(headers, guarded)
            return Caller(name="local", admin=True)
        if not guarded:
            return Caller(name="", admin=False)
        scheme, _, key = headers.get("authorization", "").partition(" ")
        offered = _digest(key.strip().encode("latin-1"))
        callers = [caller for digest, caller in self._keys if hmac.compare_digest(digest, offered)]
        if scheme.lower() != "bearer" or not callers:
            raise HTTPException(401, "Send a key as `Authorization: Bearer KEY`.", {"WWW-Authenticate": "Bearer"})
        if changes and not callers[-1].admin:
            raise HTTPException(403, "This needs an admin key.")
        return callers[-1]


def is_loopback(host: str) -> bool:
    try:
        return host.lower() == "localhost" or ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return False


def _require_local(headers: Headers, guarded: bool) -> None:
    """A browser on this machine will send any page's requests here, also under that page's own host name."""
    host = headers.get("host", "")
    if not (is_loopback(host) or is_loopback(host.rpartition(":")[0])):
        raise HTTPException(403, "Without keys, this worker answers only to localhost.")
    foreign = headers.get("origin", f"http://{host}") != f"http://{host}"
    if guarded and (foreign or headers.get("sec-fetch-site", "none") not in ("none", "same-origin")):
        raise HTTPException(403, "Without keys, this worker does not answer pages from another origin.")


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
