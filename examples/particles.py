"""Cools a Lennard-Jones gas in a periodic square until it forms drops, and saves a picture of them."""

import argparse
import time
from pathlib import Path

import accy
from accy import random, spatial

SPACING, TEMPERATURE, DT = 1.7, 0.35, 0.005
CUTOFF, SKIN = 2.5, 0.5
"""Forces reach to the cutoff. A list of neighbours reaches further, so that it lasts for several steps."""
STEPS_A_LIST, MOST_NEIGHBOURS = 10, 48


def forces(positions, neighbours, side):
    offsets = positions[:, None] - positions[neighbours]
    offsets -= side * accy.round(offsets / side)
    squares = (offsets**2).sum(-1, keepdims=True)
    inverse = accy.where((squares > 0) & (squares < CUTOFF**2), 1 / squares, 0)  # Padding is at distance 0.
    return (24 * inverse**4 * (2 * inverse**3 - 1) * offsets).sum(1)


@accy.jit
def simulate(positions, velocities, side, rounds):
    def round_(_, state):
        neighbours, _ = spatial.neighbors(state[0], CUTOFF + SKIN, MOST_NEIGHBOURS, box=side)

        def leapfrog(_, state):
            positions, velocities = state
            velocities += DT * forces(positions, neighbours, side)
            return positions + DT * velocities, velocities

        positions, velocities = accy.fori_loop(0, STEPS_A_LIST, leapfrog, state)
        return positions % side, velocities * accy.sqrt(TEMPERATURE / accy.mean(velocities**2))

    return accy.fori_loop(0, rounds, round_, (positions, velocities))[0]


def picture(positions, touching, side):
    """An SVG image, in which a particle goes from red to blue as it is surrounded."""
    discs = (
        f'<circle cx="{x:.2f}" cy="{y:.2f}" r="0.55" fill="hsl({36 * min(count, 6)} 70% 50%)"/>'
        for (x, y), count in zip(positions.tolist(), touching.tolist(), strict=True)
    )
    return f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {side} {side}">{"".join(discs)}</svg>'


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--across", type=int, default=64, help="the particles along each side at the start")
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--picture", type=Path, default=Path("particles.svg"))
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    side, places = options.across * SPACING, SPACING * accy.arange(options.across, device=options.device)
    positions = accy.stack(accy.meshgrid(places, places), -1).reshape(-1, 2)
    velocities = TEMPERATURE**0.5 * random.normal(random.key(0, device=options.device), positions.shape)
    start = time.perf_counter()
    positions = simulate(positions, velocities, side, options.steps // STEPS_A_LIST).block_until_ready()
    print(f"{len(positions):,} particles took {options.steps:,} steps in {time.perf_counter() - start:.1f} s")

    touching = spatial.neighbor_count(positions, 1.4, box=side)
    options.picture.write_text(picture(positions, touching, side))
    print(f"each touches {touching.mean():.1f} others on average; see {options.picture}")


if __name__ == "__main__":
    main()
