import pytest

import hostadam


@pytest.fixture(autouse=True)
def _takeover_ends_with_the_test():
    yield
    hostadam.disable()
