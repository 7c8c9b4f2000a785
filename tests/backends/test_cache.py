"""Whatever happens to the cache, results stay right."""

import dataclasses
import errno
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import accy
from accy.backends import cache
from accy.backends.cpu.processor import host_machine
from accy.cli import app

SCRIPT = """
import sys, numpy as np, accy
def pick(x, at):
    return accy.tanh(x @ x)[at]
x = np.eye(20, dtype="f")
assert np.allclose(accy.jit(pick)(x, 3), np.tanh(x)[3])
try:
    accy.jit(pick)(x, 20)
except IndexError as error:
    print(error.args[1].line, "accy.compiler.pipeline" in sys.modules)
"""


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path))


def start(prefix=""):
    return subprocess.Popen([sys.executable, "-c", prefix + SCRIPT], stdout=subprocess.PIPE, text=True)


def output(process):
    return process.communicate()[0].split()


def test_an_entry_is_built_once():
    asked = [("a", b"1"), ("a", b"2"), ("b", b"3")]
    assert [cache.cached(key, lambda code=code: code) for key, code in asked] == [b"1", b"1", b"3"]


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"?"]
)
def test_a_damaged_entry_is_built_again(damage):
    cache.cached("key", lambda: b"first")
    (path,) = cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("key", lambda: b"second") == cache.cached("key", lambda: b"third") == b"second"


def test_processes_share_it_and_survive_damage():
    assert [output(process)[0] for process in [start(), start()]] == ["4", "4"]
    assert output(start("\n\n")) == ["6", "False"]  # It was not compiled again, but names the new line.
    for number, path in enumerate(cache.entries()):
        whole = path.read_bytes()
        path.write_bytes([b"", whole[: len(whole) // 2], whole[:-9] + b"\xcc" * 9][number % 3])
    assert output(start()) == ["4", "True"]


def test_a_full_or_missing_disk_leaves_nothing_behind(monkeypatch):
    def full(path, content):
        path.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    assert (cache.cached("key", lambda: b"code"), cache.entries()) == (b"code", [])
    monkeypatch.setenv("ACCY_CACHE_DIR", os.devnull)
    assert cache.cached("key", lambda: b"again") == b"again"


def test_it_is_private():
    cache.cached("key", lambda: b"planted")
    assert cache.folder().stat().st_mode & 0o777 == 0o700
    cache.folder().chmod(0o777)
    assert cache.cached("key", lambda: b"own") == b"own"


def test_it_is_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 2**20)
    for number in range(200):
        cache.cached(str(number), lambda: bytes(30_000))
    assert 2**19 < sum(path.stat().st_size for path in cache.entries()) <= 2**20


def test_another_processor_has_entries_of_its_own():
    machine = host_machine()
    for each in (machine, dataclasses.replace(machine, processor="generic", features="")):
        each.compile("define void @f() { ret void }")
    assert len(cache.entries()) == 2


def test_the_command_shows_and_clears_it():
    accy.jit(lambda x: x * 1.2345)(np.ones(3))
    (mine := cache.folder() / "notes.txt").write_text("mine")
    count = len(cache.entries())
    assert count and f"  {count} entries" in CliRunner().invoke(app, ["info"]).output
    assert CliRunner().invoke(app, ["cache", "clear"]).exit_code == 0
    assert list(cache.folder().iterdir()) == [mine]
