"""Expected failures. Each message gives the cause and, where there is one, the remedy."""

from schemas.options import Failure


class FacedexError(Exception):
    """A failure that is shown to the user as its message alone."""


class UsageError(FacedexError):
    """A flag or setting has a value that cannot be used."""


class InputError(FacedexError):
    """A source, labels file or vector file cannot be used."""


class NotFoundError(InputError):
    """The gallery has no such face, identity or photo."""


class TooLargeError(InputError):
    """A request is past a stated limit."""


class UnavailableError(FacedexError):
    """A query worker cannot give a true answer just now."""


class ModelError(FacedexError):
    """A pack cannot be loaded, or is not the gallery's."""


class GalleryError(FacedexError):
    """A location holds no gallery, or one that is damaged or too new."""


class ClusterError(FacedexError):
    """Ray cannot run the work."""


class StorageError(FacedexError):
    """A folder or bucket did not do what was asked. A write that raises this may still have landed."""


class MissingObjectError(StorageError):
    """The store answered that the object does not exist."""


class DeniedError(StorageError):
    """The store refused access to one object or prefix."""


class ArchivedError(StorageError):
    """The object is in cold storage."""


class CredentialsError(FacedexError):
    """The store rejects our credentials, so no request can succeed."""


class PhotoError(FacedexError):
    """One photo cannot be read."""

    def __init__(self, failure: Failure, detail: str) -> None:
        super().__init__(failure, detail)
        self.failure = failure
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.failure}: {self.detail}"
