from accy.base import extents
from accy.kernel.schedules import block_share


def test_a_few_blocks_are_shared_out_evenly():
    assert [block_share(56, count, cores=2) for count in (40, 64, 150, 10_000)] == [56, 32, 38, 56]
    assert block_share(100, 250, cores=16, unit=8) == 88
    assert block_share(100, extents.symbol("n"), cores=2, unit=8) == 104
