import pytest


@pytest.fixture(scope="session")
def kit():
    """Imported late, so that collecting the tests does not start TensorFlow."""
    from tests.data import kit

    return kit


@pytest.fixture(scope="session")
def pipelines():
    from tests.data import pipelines

    return pipelines


@pytest.fixture(scope="session")
def files(pipelines, tmp_path_factory):
    return pipelines.write_files(tmp_path_factory.mktemp("files"))
