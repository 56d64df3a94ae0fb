"""The closed sets of names that appear in flags, tables and results. Standard library only."""

from enum import StrEnum

LABEL_WORDS = "folders", "embedded"  # any other value of --labels is the path of a file


class Quality(StrEnum):
    OFF = "off"
    STANDARD = "standard"
    STRICT = "strict"


class Device(StrEnum):
    AUTO = "auto"
    CPU = "cpu"
    CUDA = "cuda"


class PhotoStatus(StrEnum):
    OK = "ok"
    NO_FACE = "no_face"
    FAILED = "failed"


class Rejection(StrEnum):
    """Why the quality filter kept a face out of the index."""

    TOO_SMALL = "too_small"
    BLURRY = "blurry"
    EXTREME_POSE = "extreme_pose"
    BAD_EXPOSURE = "bad_exposure"
    LOW_CONFIDENCE = "low_confidence"
    CUT_OFF = "cut_off"
    UNREADABLE = "unreadable"
    TOO_MANY_FACES = "too_many_faces"


class Failure(StrEnum):
    """Why a photo could not be processed."""

    EMPTY = "empty"
    NOT_AN_IMAGE = "not_an_image"
    CORRUPT = "corrupt"
    TOO_LARGE = "too_large"
    BAD_NAME = "bad_name"
    UNREADABLE = "unreadable"
    ARCHIVED = "archived"
    CRASHED = "crashed"


# The same bytes may work next time, so every ingest tries these photos again.
PASSING_FAILURES = frozenset({Failure.UNREADABLE, Failure.ARCHIVED, Failure.CRASHED})


class Refusal(StrEnum):
    """Why a photo was not enrolled."""

    BAD_PHOTO = "bad_photo"
    NO_FACE = "no_face"
    POOR_FACE = "poor_face"
    NO_MAIN_FACE = "no_main_face"
    ERASED = "erased"
    OTHER_IDENTITY = "other_identity"


class Tune(StrEnum):
    HEAD = "head"
    TOP = "top"
    ALL = "all"


class Architecture(StrEnum):
    IRESNET18 = "iresnet18"
    IRESNET50 = "iresnet50"
    IRESNET100 = "iresnet100"
    MOBILEFACENET = "mobilefacenet"
    DEEPID = "deepid"


class Loss(StrEnum):
    SOFTMAX = "softmax"
    TRIPLET = "triplet"
    LSOFTMAX = "lsoftmax"
    SPHEREFACE = "sphereface"
    COSFACE = "cosface"
    ARCFACE = "arcface"
    JOINT_BAYES = "joint-bayes"
