import pytest

from tests.support.link import Link


@pytest.fixture
def link(cluster):
    """The network between a laptop and the job manager."""
    with Link(int(cluster.address.rpartition(":")[2])) as link:
        yield link
