import pytest

import accy


@pytest.fixture(autouse=True)
def on_device(device):
    with accy.default_device(device):
        yield
