"""Compiled code on disk, found by a hash of everything that went into it.

An entry starts with a checksum, so one that is damaged is simply built again. If the folder cannot be
written to, everything still works, only without the cache.
"""

import contextlib
import hashlib
import os
import tempfile
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 512 * 2**20


def folder() -> Path:
    return Path(os.environ.get("ACCY_CACHE_DIR") or platformdirs.user_cache_dir("accy")) / "kernels"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode()).hexdigest()
    path = folder() / name
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:32] == _checksum(name, entry[32:]):
            return entry[32:]
    content = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(_checksum(name, content) + content)
        os.replace(file.name, path)
        if name.startswith("00"):  # One write in 256 pays for listing the folder.
            _trim(path.parent)
    return content


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim(directory: Path) -> None:
    """Removes the oldest entries beyond MOST_BYTES."""
    total = 0
    for entry in sorted(os.scandir(directory), key=lambda entry: -entry.stat().st_mtime):
        total += entry.stat().st_size
        if total > MOST_BYTES:
            os.unlink(entry)
