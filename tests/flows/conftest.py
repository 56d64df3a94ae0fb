import pytest

from workers.cluster.runtime import connected


@pytest.fixture(scope="module")
def local_ray():
    """One Ray for a module's runs, which would otherwise each start their own."""
    with connected():
        yield
