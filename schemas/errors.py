"""Expected failures. Each message gives the cause and, where there is one, the remedy."""

from schemas.options import Failure, Refusal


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


class InvalidError(InputError):
    """A request does not have the shape that its route takes."""


class RefusedError(InputError):
    """A photo was not enrolled."""

    def __init__(self, reason: Refusal, message: str) -> None:
        super().__init__(reason, message)
        self.reason, self.message = reason, message

    def __str__(self) -> str:
        return self.message


class BusyError(FacedexError):
    """A query worker has as much as it can take."""


class UnconfirmedError(FacedexError):
    """A change would reach further than was asked, and so was not made."""


class UnavailableError(FacedexError):
    """A query worker cannot give a true answer just now."""


class ModelError(FacedexError):
    """A pack cannot be loaded, or is not the gallery's."""


class GpuError(ModelError):
    """The GPU cannot be used, or has too little free memory."""


class GalleryError(FacedexError):
    """A location holds no gallery, or one that is damaged or too new."""


class DamagedIndexError(GalleryError):
    """A file of the index, which can be built again from the tables, is missing or damaged."""


class ClusterError(FacedexError):
    """Ray cannot run the work."""


class StorageError(FacedexError):
    """A folder or bucket did not do what was asked. A write that raises this may still have landed."""


class MissingObjectError(StorageError):
    """The store answered that the object does not exist."""


class DeniedError(StorageError):
    """The store refused access to one object or prefix."""


class MissingBucketError(StorageError):
    """The store answered that the whole bucket does not exist."""


class DiskFullError(StorageError):
    """There is no room, or no quota, for a write."""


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


class ActorLostError(ClusterError):
    """The actor died or hung during a call, and has been replaced. The call may have finished first."""
