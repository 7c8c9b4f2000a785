import dataclasses

import pytest

import accy


@pytest.fixture(autouse=True)
def webgpu(opened):
    """The Device, as the default one."""
    device = opened("webgpu")
    with accy.default_device(device):
        yield device


@pytest.fixture
def pretend(webgpu, monkeypatch):
    """Changes what is known of the adapter, for the programs that are compiled afterwards."""

    def change(**fields):
        adapter = dataclasses.replace(webgpu.adapter, **fields)
        monkeypatch.setattr(webgpu, "adapter", adapter)
        monkeypatch.setattr(webgpu.queue, "_adapter", adapter)

    return change
