"""Typed settings: flags over FACEDEX_* variables over defaults."""

from pathlib import Path
from typing import Any, Self

from pydantic import ByteSize, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from schemas.errors import UsageError
from schemas.options import Device, Quality

MAX_K = 1000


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
    photo_timeout: float = Field(180, gt=0)

    shard_size: int | None = Field(None, ge=1000)
    search_memory: ByteSize | None = None  # of one machine; all that it has by default
    max_tail: int = Field(100_000, ge=1)

    k: int = Field(10, ge=1, le=MAX_K)
    fpir: float = Field(0.01, gt=0, lt=1)
    fmr: float = Field(0.001, gt=0, lt=1)

    @classmethod
    def load(cls, **flags: Any) -> Self:
        """Combine the flags that were given (not None) with the environment."""
        try:
            return cls(**{name: value for name, value in flags.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
            name = str(problem["loc"][0])
            given = flags.get(name) is not None
            where = f"--{name.replace('_', '-')}" if given else f"FACEDEX_{name.upper()}"
            raise UsageError(f"{where} is {problem['input']!r}. {problem['msg']}.") from None
