import os
from pathlib import Path
from unittest import mock

import pytest

from workers.cluster.runtime import connected


@pytest.fixture(scope="module")
def local_ray():
    """One Ray for a module's runs, which would otherwise each start their own. Its actors can import the tests."""
    with mock.patch.dict(os.environ, PYTHONPATH=str(Path(__file__).parents[2])), connected():
        yield
