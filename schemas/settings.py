"""Typed settings: flags over FACEDEX_* variables over defaults."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ByteSize, Field, SecretStr, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from schemas.errors import UsageError
from schemas.options import Device, Quality
from schemas.privacy import cluster_address

MAX_K = 1000


_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST = timedelta(days=36500)


def duration(value: str) -> timedelta:
    found = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([smhdw])", "0s" if value == "0" else value.strip().lower())
    if not found:
        raise ValueError("Write a number and a unit, such as 0s, 30m, 12h or 365d")
    return timedelta(seconds=min(float(found[1]) * _SECONDS[found[2]], _LONGEST.total_seconds()))


Duration = Annotated[timedelta, BeforeValidator(lambda value: duration(value) if isinstance(value, str) else value)]


@dataclass(frozen=True)
class NodeCache:
    """The cache folder of the machine that this is used on. Sent to a cluster's node, it becomes that node's own."""

    path: Path

    def __reduce__(self) -> tuple[Callable[..., "NodeCache"], tuple[Path, ...]]:
        return (_own_cache, ()) if cluster_address() else (NodeCache, (self.path,))


def _own_cache() -> NodeCache:
    return Settings.load().node_cache


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix="FACEDEX_", env_ignore_empty=True, frozen=True)

    gallery: str = Field("./gallery", min_length=1)
    cache: Path = Field(default_factory=lambda: Path.home() / ".cache" / "facedex")
    device: Device = Device.AUTO
    actors: int | None = Field(None, ge=1)

    # Left unset, these follow the gallery.
    model: str | None = None
    quality: Quality | None = None
    min_face: int | None = Field(None, ge=16, le=4096)

    labels: str | None = None
    allow_deletions: bool = False
    grouping: bool = True
    photo_timeout: float = Field(180, gt=0)
    warm_actors: bool = False
    gpu_wait: Duration = timedelta(minutes=10)

    recovery: Duration = timedelta(days=30)
    grace: Duration = timedelta(hours=1)
    unseen_for: Duration | None = None

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    # Of `up`, which otherwise takes free ones.
    prefect_port: int | None = Field(None, ge=1, le=65535)
    ray_port: int | None = Field(None, ge=1, le=65535)
    search_keys: SecretStr = SecretStr("")
    admin_keys: SecretStr = SecretStr("")
    max_requests: int = Field(256, ge=1)
    request_memory: ByteSize = Field(ByteSize(2 << 30), ge=64 << 20)
    source: str | None = None  # lets a query worker say which events the intake will ignore
    stale_after: Duration = timedelta(seconds=15)
    server: str | None = None
    key: SecretStr = SecretStr("")

    sqs_url: str | None = None
    # Each is a cron line, a duration, or "off".
    ingest_schedule: str = "1h"
    reindex_schedule: str = "0 2 * * *"
    cleanup_schedule: str = "0 3 * * *"

    shard_size: int | None = Field(None, ge=1000)
    search_memory: ByteSize | None = None  # of one machine; all that it has by default
    max_tail: int = Field(100_000, ge=1)

    k: int = Field(10, ge=1, le=MAX_K)
    fpir: float = Field(0.01, gt=0, lt=1)
    fmr: float = Field(0.001, gt=0, lt=1)

    @property
    def node_cache(self) -> NodeCache:
        return NodeCache(self.cache.absolute())

    def search_device(self, lasting: bool) -> Device:
        """Left to choose, only a `lasting` process takes a GPU: starting on one is slower than a few searches."""
        return self.device if lasting or self.device is Device.CUDA else Device.CPU

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Combine the flags that were given (not None) with the environment."""
        return from_flags(cls, flags)


def from_flags[Options: BaseModel](kind: type[Options], flags: Mapping[str, Any]) -> Options:
    """A flag that is None was not given. A bad value is blamed on its flag, or else on its variable."""
    if unknown := set(flags) - set(kind.model_fields):
        raise UsageError(f"There is no setting {min(unknown)!r}. docs/commands.md lists them.")
    try:
        return kind(**{name: value for name, value in flags.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        where = f"FACEDEX_{name.upper()}" if flags.get(name) is None else f"--{name.replace('_', '-')}"
        raise UsageError(f"{where} is {problem['input']!r}. {problem['msg'].removeprefix('Value error, ')}.") from None
