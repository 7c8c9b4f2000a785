import pytest

from accy.backends import get_device
from accy.base.errors import DeviceError


def pytest_addoption(parser):
    parser.addoption("--thorough", action="store_true", help="run the wide sweeps too")


@pytest.fixture(scope="session")
def thorough(request):
    return request.config.getoption("--thorough")


@pytest.fixture(scope="session", params=["reference", "cpu", "cuda"])
def device(request):
    """The name of each device in turn. One that this machine lacks is skipped, with the reason."""
    try:
        get_device(request.param)
    except DeviceError as error:
        pytest.skip(f"needs {request.param}: {error.args[0]}")
    return request.param
