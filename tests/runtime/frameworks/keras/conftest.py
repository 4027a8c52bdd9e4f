import gc

import pytest


@pytest.fixture(scope="session")
def cases():
    from tests.runtime.frameworks.keras.scripts import models

    gc.freeze()  # tracing sets off many collections, and each would go through all of TensorFlow's objects
    return models


@pytest.fixture
def job(cases, tmp_path):
    from tests.runtime.frameworks.keras.rehearsal import Rehearsal

    numbers = iter(range(99))
    return lambda source, **options: Rehearsal(tmp_path / str(next(numbers)), source, **options)
