"""Recovers the frequency of a noisy tone by gradient descent.

The loss has a dip at the true frequency and ripples elsewhere, so many guesses descend at once, along a named
`guess` axis, and the best one wins.
"""

import numpy as np

import accy

FREQUENCY = 13.37
"""In hertz: what there is to recover from one second of samples."""


def loss(frequency, time, samples):
    """The power that is left after taking out the best tone of this frequency, whatever its phase."""
    angle = 2 * accy.pi * frequency * time
    overlaps = [accy.mean(samples * wave(angle), axis="time") for wave in (accy.sin, accy.cos)]
    return accy.mean(samples**2, axis="time") - 2 * sum(overlap**2 for overlap in overlaps)


@accy.jit
def descend(guesses, time, samples):
    each = accy.vmap(accy.value_and_grad(loss), in_axes="guess")

    def step(_, guesses):
        return guesses - 0.2 * each(guesses, time, samples)[1]

    guesses = accy.fori_loop(0, 100, step, guesses)
    losses, _ = each(guesses, time, samples)
    return guesses[{"guess": accy.argmin(losses, axis="guess")}]


def main():
    time = np.linspace(0, 1, 2000, dtype=np.float32)
    noise = np.random.default_rng(0).normal(0, 0.5, time.shape).astype(np.float32)
    samples = np.sin(2 * np.pi * FREQUENCY * time + 1) + noise
    guesses = accy.linspace(1, 40, 64).named("guess")
    found = descend(guesses, accy.asarray(time).named("time"), accy.asarray(samples).named("time"))
    print(f"true frequency {FREQUENCY:.2f} Hz, recovered {found:.2f} Hz")


if __name__ == "__main__":
    main()
