"""Fits the four rates of a predator-prey model to noisy counts, by differentiating through the solver."""

import numpy as np

import accy

RATES = np.float32([1.1, 0.4, 0.1, 0.4])
"""What there is to recover: prey births, prey eaten, predator births and predator deaths."""
STEPS, DT = 200, 0.05


def slope(rates, state):
    prey, predators = state
    return accy.stack([prey * (rates[0] - rates[1] * predators), predators * (rates[2] * prey - rates[3])])


def solve(rates):
    """The populations after each step of the classical Runge-Kutta method."""

    def step(state, _):
        k1 = slope(rates, state)
        k2 = slope(rates, state + DT / 2 * k1)
        k3 = slope(rates, state + DT / 2 * k2)
        k4 = slope(rates, state + DT * k3)
        state = state + DT / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return state, state

    return accy.scan(step, accy.asarray([6.0, 2.0]), length=STEPS)[1]


@accy.jit
def improve(log_rates, counts):
    """One damped Gauss-Newton step. Working with logarithms keeps the rates positive."""

    def errors(log_rates):
        return accy.log(solve(accy.exp(log_rates)) / counts).reshape(-1)

    loss, gradient = accy.value_and_grad(lambda x: accy.sum(errors(x) ** 2) / 2)(log_rates)
    jacobian = accy.jacfwd(errors)(log_rates)
    return log_rates - accy.linalg.solve(jacobian.T @ jacobian + loss * accy.eye(4), gradient), loss


def main():
    noise = np.random.default_rng(0).normal(0, 0.03, (STEPS, 2)).astype(np.float32)
    counts = solve(accy.asarray(RATES)) * np.exp(noise)
    log_rates = accy.log(accy.asarray([0.8, 0.3, 0.15, 0.5]))
    for step in range(8):
        log_rates, loss = improve(log_rates, counts)
        print(f"step {step}: loss {loss:.3f}")
    for name, rates in (("true", RATES), ("fitted", accy.exp(log_rates))):
        print(f"{name} rates:", *(f"{rate:.3f}" for rate in rates.tolist()))


if __name__ == "__main__":
    main()
