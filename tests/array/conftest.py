import zlib


def pytest_configure(config):
    config.addinivalue_line("markers", "one_in(n): without --thorough, a compiled device runs one case in n")


def pytest_collection_modifyitems(config, items):
    def runs(item):
        mark = item.get_closest_marker("one_in")
        if not mark or item.callspec.params["device"] == "reference":
            return True
        return zlib.crc32(item.name.encode()) % mark.args[0] == 0

    if not config.getoption("--thorough"):
        items[:] = filter(runs, items)
