"""Compiled code on disk, found by a hash of everything that went into it.

An entry starts with a checksum, so one that is damaged is simply built again. If the folder cannot be written
to, or someone else could write to it, everything still works, only without the cache.
"""

import contextlib
import hashlib
import os
import re
import stat
import uuid
from collections.abc import Callable
from pathlib import Path

import platformdirs

MOST_BYTES = 512 * 2**20
_SLACK = 32
"""The folder is trimmed about each time that MOST_BYTES / _SLACK have been written, by any processes."""
_LEAST_BYTES = 4096
"""What even the smallest file takes."""


def folder() -> Path:
    return Path(os.environ.get("ACCY_CACHE_DIR") or platformdirs.user_cache_dir("accy")) / "kernels"


def cached(key: str, build: Callable[[], bytes]) -> bytes:
    name = hashlib.sha256(key.encode(errors="surrogatepass")).hexdigest()
    path = folder() / name
    with contextlib.suppress(OSError):
        _require_private(path.parent)
        entry = path.read_bytes()
        if entry[:32] == _checksum(name, entry[32:]):
            return entry[32:]
    content = build()
    with contextlib.suppress(OSError):
        _write(path, _checksum(name, content) + content)
        if int(name, 16) % (MOST_BYTES // _SLACK) < max(len(content), _LEAST_BYTES):
            _trim()
    return content


def entries() -> list[Path]:
    """They include those that a killed process left half written."""
    return [path for path in folder().glob("*") if re.fullmatch(r"[0-9a-f]{64}(\.[0-9a-f]{32})?", path.name)]


def _require_private(directory: Path) -> None:
    status = directory.stat()
    if status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        raise PermissionError(f"others can put code in {directory}")


def _write(path: Path, content: bytes) -> None:
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(path.parent)
    partial = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _checksum(name: str, content: bytes) -> bytes:
    return hashlib.sha256(name.encode() + content).digest()


def _trim() -> None:
    """Removes the oldest entries, until there is room for what will be written before the next time."""
    total, found = 0, {path: path.stat() for path in entries()}
    for path, status in sorted(found.items(), key=lambda item: -item[1].st_mtime):
        total += max(status.st_size, _LEAST_BYTES)
        if total > MOST_BYTES - 4 * MOST_BYTES // _SLACK:
            path.unlink(missing_ok=True)
