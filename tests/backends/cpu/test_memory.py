from accy.backends.cpu import memory


def test_idle_blocks_are_kept_up_to_the_limit_and_no_further(monkeypatch):
    monkeypatch.setattr(memory, "IDLE_BYTES", 2**22)
    memory.empty_cache()
    small, large = memory.shelf_for(2**20), memory.shelf_for(3 * 2**20)

    def idle_after(*shelves):
        held = [*map(memory.PooledStorage, shelves)]
        while held:
            held.pop()
        return len(small.blocks), len(large.blocks)

    assert idle_after(small, small, small) == (3, 0)
    in_use = [memory.PooledStorage(small) for _ in range(2)]
    assert idle_after(large) == (1, 1)
    in_use.clear()
    assert idle_after() == (2, 0)
    assert idle_after(memory.shelf_for(2**23)) == (0, 0)
