"""A ripple on a periodic pond, split over the ranks: `mpiexec -n 4 python examples/split_wave.py`."""

import accy
from accy import distributed

SIDE, STEPS, COURANT = 256, 200, 0.5
HALO = 10
"""The rows that a strip borrows from each neighbour, and so the steps that it can then take alone."""


def leapfrog(pair, _):
    before, now = pair
    around = sum(accy.roll(now, way, axis) for way in (1, -1) for axis in (0, 1))
    return (now, 2 * now - before + COURANT**2 * (around - 4 * now)), None


def some_steps(pair, _):
    """What the strip's ends get wrong creeps inwards by a row in each step, and so stays in the halos."""
    above = distributed.shift([strip[-2 * HALO : -HALO] for strip in pair], 1)
    below = distributed.shift([strip[HALO : 2 * HALO] for strip in pair], -1)
    pair = tuple(x.at[:HALO].set(a).at[-HALO:].set(b) for x, a, b in zip(pair, above, below, strict=True))
    return accy.scan(leapfrog, pair, length=HALO)[0], None


@accy.jit(static_argnums=1)
def advance(strip, steps):
    padded = accy.pad(strip, ((HALO, HALO), (0, 0)))
    return accy.scan(some_steps, (padded, padded), length=steps // HALO)[0][1][HALO:-HALO]


def main():
    if SIDE % distributed.size() or HALO * distributed.size() > SIDE:
        raise SystemExit(f"the number of ranks must divide {SIDE}, and leave each {HALO} rows")
    rows = SIDE // distributed.size()
    y, x = accy.arange(rows)[:, None] + rows * distributed.rank(), accy.arange(SIDE)
    drop = accy.exp(-((x - 100) ** 2 + (y - 70) ** 2) / 50)
    pond = distributed.all_gather(advance(drop, STEPS), tiled=True)
    if distributed.rank() == 0:
        print(f"volume {pond.sum():.3f}, highest {pond.max():.5f}, at (170, 100) {pond[170, 100]:.5f}")


if __name__ == "__main__":
    main()
