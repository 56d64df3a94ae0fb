import pytest

from tests.command import result
from tests.photos import folder_of_people


@pytest.fixture
def photos(tmp_path, no_ray):
    """Three people with two photos each, ingested with their folders as labels."""
    photos = folder_of_people(tmp_path / "photos")
    result("ingest", photos, "--model", "dlib", "--labels", "folders")
    return photos
