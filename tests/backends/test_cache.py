import pytest

from accy.backends import cache


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("ACCY_CACHE_DIR", str(tmp_path))
    return tmp_path


def test_an_entry_is_built_once():
    assert [
        cache.cached(key, lambda code=code: code) for key, code in [("a", b"1"), ("a", b"2"), ("b", b"3")]
    ] == [b"1", b"1", b"3"]


@pytest.mark.parametrize(
    "damage", [lambda entry: entry[:-1], lambda entry: b"", lambda entry: entry[:-1] + b"?"]
)
def test_a_damaged_entry_is_built_again(damage):
    cache.cached("key", lambda: b"first")
    (path,) = cache.folder().iterdir()
    path.write_bytes(damage(path.read_bytes()))
    assert cache.cached("key", lambda: b"second") == cache.cached("key", lambda: b"third") == b"second"


def test_works_where_nothing_can_be_written(folder):
    (folder / "kernels").write_text("a file, where the folder should be")
    assert cache.cached("key", lambda: b"code") == b"code"


def test_stays_bounded(monkeypatch):
    monkeypatch.setattr(cache, "MOST_BYTES", 1000)
    for number in range(3000):
        cache.cached(str(number), bytes)
    assert len(list(cache.folder().iterdir())) < 1500
