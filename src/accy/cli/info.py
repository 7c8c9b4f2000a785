"""`accy info` and `accy cache`: the devices, the versions, and the compiled code on disk."""

import importlib.metadata
import platform
from contextlib import suppress

import typer

import accy
from accy.backends import cache as kernels
from accy.backends import get_device
from accy.base.errors import DeviceError
from accy.cli.files import reporting

_PACKAGES = ("numpy", "llvmlite", "cuda-bindings", "nvmath-python", "wgpu", "mpi4py")

cache = typer.Typer(no_args_is_help=True, help="Manage the kernels and tuning results on disk.")


def info() -> None:
    """Show the devices, the versions and the cache."""
    print(f"accy {accy.__version__} on Python {platform.python_version()}, {platform.platform()}")
    for package in _PACKAGES:
        with suppress(importlib.metadata.PackageNotFoundError):
            print(f"  {package} {importlib.metadata.version(package)}")
    with reporting():
        found = [name for name in accy.devices() if name != "reference"]
    print("devices:")
    for name in dict.fromkeys([*found, "cuda", "webgpu"]):
        try:
            target = get_device(name).target
        except DeviceError as error:
            print(f"  {name}: none ({error.args[0]})")
        else:
            cores = f"{target.cores} {'multiprocessors' if target.gpu else 'threads'}, " * (name != "webgpu")
            print(f"  {name}: {target.processor}, {cores}with", ", ".join(sorted(target.features)))
    sizes = [entry.stat().st_size for entry in kernels.entries()]
    print(f"cache: {kernels.folder().parent}")
    print(f"  {len(sizes)} entries of {sum(sizes) / 2**20:.1f} MiB, out of {kernels.MOST_BYTES // 2**20} MiB")


@cache.command()
def clear() -> None:
    """Remove the compiled kernels and the tuning results."""
    from accy.library import winners

    with reporting():
        paths = [*kernels.entries(), *winners.folder().glob("[0-9a-f]" * 32 + ".json")]
        for path in paths:
            path.unlink(missing_ok=True)
    print(f"removed {len(paths)} entries from {kernels.folder().parent}")
