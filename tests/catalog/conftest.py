import pytest

from accy import catalog


@pytest.fixture(autouse=True)
def nothing_stays_registered():
    yield
    for entry in {(entry.target, entry.version): entry for entry in catalog.entries()}.values():
        if entry.registered:
            catalog.unregister(entry)


@pytest.fixture(scope="session")
def compiling(device):
    """Each device that runs kernels. The simulator, which is a GPU, stands in for the reference."""
    return "simulator" if device == "reference" else device
