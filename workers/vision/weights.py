"""Weight files: found, downloaded or converted once on each machine."""

import errno
import importlib.util
import logging
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from index.files import file_digest, written_whole
from schemas.errors import ModelError

_TIMEOUT_SECONDS = 30

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LocalFile:
    path: Path

    def fetch(self, cache: Path) -> Path:
        return self.path

    def identity(self) -> str:
        return weights_digest(self.path)


@dataclass(frozen=True)
class Download:
    """A file at a URL. It is kept in CACHE/downloads under its own name, where a user may also put it by hand."""

    url: str
    sha256: str
    known_as: str | None = field(default=None, kw_only=True)  # to fingerprints, if not by its digest

    @property
    def name(self) -> str:
        return self.url.rpartition("/")[2]

    def fetch(self, cache: Path) -> Path:
        path = cached(cache / "downloads" / self.name, self._download)
        if not self._has_published_checksum(path):
            raise ModelError(f"{path} does not have the published checksum. Delete it and run again.")
        return path

    def identity(self) -> str:
        return self.known_as or self.sha256

    def _has_published_checksum(self, path: Path) -> bool:
        return weights_digest(path) == self.sha256

    def _download(self, target: Path) -> None:
        logger.info("Downloading %s", self.url)
        try:
            self._transfer(target)
        except Exception as error:  # the HTTP clients and the hub's Xet client share no narrower type
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise  # `cached` reports a full disk
            raise self._failure(_cause_of(error), target.parent) from None
        if not self._has_published_checksum(target):
            raise self._failure("wrong checksum", target.parent)

    def _transfer(self, target: Path) -> None:
        from urllib.request import urlopen

        # Unlike a read in parts, a whole read fails on a body that is cut short.
        with urlopen(self.url, timeout=_TIMEOUT_SECONDS) as reply:
            target.write_bytes(reply.read())

    def _failure(self, cause: str, folder: Path) -> ModelError:
        return ModelError(
            f"Cannot download {self.url} ({cause}).\n"
            f"Offline, put that file in {folder}, or use --model dlib, a pack folder or an .onnx file."
        )


@dataclass(frozen=True)
class HubDownload(Download):
    """A file in a Hugging Face repository."""

    endpoint: str
    repository: str

    def _transfer(self, target: Path) -> None:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils.tqdm import tqdm

        folder = target.with_suffix(".hub")
        try:
            downloaded = hf_hub_download(
                self.repository,
                self.name,
                endpoint=self.endpoint,
                local_dir=folder,
                token=False,  # the files are public, so the user's token is not sent
                force_download=True,  # otherwise a refused connection is retried for over 20 s
                tqdm_class=partial(tqdm, disable=True),  # type: ignore[call-overload]
            )
            Path(downloaded).replace(target)
        finally:
            shutil.rmtree(folder, ignore_errors=True)


Weights = LocalFile | Download


def from_hub(repository: str, name: str, sha256: str) -> Download:
    endpoint = os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")
    return HubDownload(f"{endpoint}/{repository}/resolve/main/{name}", sha256, endpoint, repository)


def _cause_of(error: BaseException) -> str:
    """One line on why a download failed: the HTTP status, or else the message of the innermost error."""
    while True:
        response = getattr(error, "response", None)
        if status := getattr(response, "status_code", None) or getattr(error, "status", None):
            return f"HTTP {status}"
        if error.__cause__ is None:
            return str(error).strip().partition("\n")[0] or type(error).__name__
        error = error.__cause__


def in_package(package: str, name: str) -> Path:
    """A data file of an installed package, which is not imported."""
    spec = importlib.util.find_spec(package)
    if spec is None or spec.origin is None:
        raise ModelError(f'This needs the package {package}. In a clone of facedex, run: pip install ".[demo]"')
    return Path(spec.origin).parent / name


def cached(path: Path, make: Callable[[Path], object]) -> Path:
    """Return `path`. If it is absent, one process on this machine first writes it atomically with `make`."""
    if path.exists():
        return path
    from filelock import FileLock

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock")):
            if not path.exists():
                # The draft has a fixed name, so it replaces the draft of a process that was killed.
                with written_whole(path, draft=path.with_name(f".{path.name}.draft")) as draft:
                    make(draft)
    except OSError as error:
        raise ModelError(f"Cannot write {path}: {error.strerror}. Set FACEDEX_CACHE to another folder.") from None
    return path


def weights_digest(path: Path) -> str:
    """The file's SHA-256. Raises ModelError if the file cannot be read."""
    try:
        return file_digest(path)
    except OSError as error:
        raise ModelError(f"Cannot read {path}: {error.strerror}.") from None
