import gc

import pytest


@pytest.fixture(scope="session")
def cases():
    from tests.runtime.keras.scripts import models

    gc.freeze()  # tracing sets off many collections, and each would go through all of TensorFlow's objects
    return models
