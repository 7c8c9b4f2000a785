"""A ripple on a periodic pond, split over the ranks: `mpiexec -n 4 python examples/split_wave.py`."""

import accy
from accy import distributed

SIDE, STEPS, COURANT = 256, 200, 0.5


def laplacian(strip):
    """The rows next to the strip come from the ranks on either side."""
    above, below = distributed.shift(strip[-1:], 1), distributed.shift(strip[:1], -1)
    rows = accy.concat([above, strip, below])
    return rows[:-2] + rows[2:] + accy.roll(strip, 1, axis=1) + accy.roll(strip, -1, axis=1) - 4 * strip


@accy.jit(static_argnums=1)
def advance(strip, steps):
    def leapfrog(pair, _):
        before, now = pair
        return (now, 2 * now - before + COURANT**2 * laplacian(now)), None

    return accy.scan(leapfrog, (strip, strip), length=steps)[0][1]


def main():
    if SIDE % distributed.size():
        raise SystemExit(f"the number of ranks must divide {SIDE}")
    rows = SIDE // distributed.size()
    y, x = accy.arange(rows)[:, None] + rows * distributed.rank(), accy.arange(SIDE)
    drop = accy.exp(-((x - 100) ** 2 + (y - 70) ** 2) / 50)
    pond = distributed.all_gather(advance(drop, STEPS), tiled=True)
    if distributed.rank() == 0:
        print(f"volume {pond.sum():.3f}, highest {pond.max():.5f}, at (170, 100) {pond[170, 100]:.5f}")


if __name__ == "__main__":
    main()
