"""Weight files: found, downloaded or converted once on each machine."""

import hashlib
import importlib.util
import logging
import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from schemas.errors import ModelError

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalFile:
    path: Path

    def fetch(self, cache: Path) -> Path:
        return self.path

    def identity(self) -> str:
        return file_digest(self.path)


@dataclass(frozen=True)
class Download:
    url: str
    sha256: str | None  # None where the publisher gives none

    def fetch(self, cache: Path) -> Path:
        path = cached(cache / "downloads" / self.url.rpartition("/")[2], self._download)
        if self.sha256 and file_digest(path) != self.sha256:
            raise ModelError(f"{path} does not have the published checksum. Delete it and run again.")
        return path

    def identity(self) -> str:
        return self.sha256 or self.url.rpartition("/")[2]

    def _download(self, target: Path) -> None:
        import httpx

        logger.info("Downloading %s", self.url)
        try:
            with httpx.stream("GET", self.url, follow_redirects=True, timeout=30) as reply:
                problem = None if reply.is_success else f"HTTP {reply.status_code}"
                with target.open("wb") as file:
                    file.writelines(() if problem else reply.iter_bytes())
        except httpx.HTTPError as error:
            problem = str(error) or type(error).__name__
        if not problem and self.sha256 and file_digest(target) != self.sha256:
            problem = "wrong checksum"
        if problem:
            raise ModelError(
                f"Cannot download {self.url} ({problem}).\n"
                f"Offline, put that file in {target.parent}, or use --model dlib, a pack folder or an .onnx file."
            )


Weights = LocalFile | Download


def from_hub(repository: str, name: str, sha256: str) -> Download:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return Download(f"{endpoint}/{repository}/resolve/main/{name}", sha256)


def in_package(package: str, name: str) -> Path:
    """A data file of an installed package, which is not imported."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModelError(f'This needs the package {package}. In a clone of facedex, run: pip install ".[demo]"')
    return Path(spec.origin).parent / name


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`, which one process of this machine first fills, whole or not at all, if it is absent."""
    if path.exists():
        return path
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                draft = path.with_name(f".{path.name}.draft")
                try:
                    make(draft)
                    draft.replace(path)
                finally:
                    if draft.is_file():
                        draft.unlink()
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}. Set FACEDEX_CACHE to another folder.") from None
    return path


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
