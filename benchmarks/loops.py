"""The whole programs among the cases, as explicit parallel loops for Numba, with derivatives done by hand."""

import numpy as np
from numba import njit, prange

f32 = np.float32
serial, inlined = njit(fastmath=True, error_model="numpy"), njit(inline="always", fastmath=True)


@inlined
def lorenz_slope(x, y, z):
    return f32(10) * (y - x), x * (f32(28) - z) - y, x * y - f32(8 / 3) * z


def lorenz(s, steps):
    out, h, half, sixth, two = np.empty_like(s), f32(0.001), f32(0.0005), f32(0.001 / 6), f32(2)
    for i in prange(len(s)):
        x, y, z = s[i, 0], s[i, 1], s[i, 2]
        for _ in range(steps):
            ax, ay, az = lorenz_slope(x, y, z)
            bx, by, bz = lorenz_slope(x + half * ax, y + half * ay, z + half * az)
            cx, cy, cz = lorenz_slope(x + half * bx, y + half * by, z + half * bz)
            dx, dy, dz = lorenz_slope(x + h * cx, y + h * cy, z + h * cz)
            x = x + sixth * (ax + two * (bx + cx) + dx)
            y = y + sixth * (ay + two * (by + cy) + dy)
            z = z + sixth * (az + two * (bz + cz) + dz)
        out[i, 0], out[i, 1], out[i, 2] = x, y, z
    return out


def lennard_jones(positions):
    out, x, y, z = (
        np.empty_like(positions),
        positions[:, 0].copy(),
        positions[:, 1].copy(),
        positions[:, 2].copy(),
    )
    for i in prange(len(x)):
        fx = fy = fz = f32(0)
        for j in range(len(x)):
            dx, dy, dz = x[i] - x[j], y[i] - y[j], z[i] - z[j]
            inverse = f32(1) / (dx * dx + dy * dy + dz * dz) if i != j else f32(0)
            sixth = inverse * inverse * inverse
            push = sixth * inverse * (f32(48) * sixth - f32(24))
            fx, fy, fz = fx + push * dx, fy + push * dy, fz + push * dz
        out[i, 0], out[i, 1], out[i, 2] = fx, fy, fz
    return out


def wave(start, steps):
    grids = start.copy(), start.copy()
    for step in range(steps):
        u, before = grids[step % 2], grids[1 - step % 2]
        for i in prange(1, len(u) - 1):
            above, row, below, out = u[i - 1], u[i], u[i + 1], before[i]
            for j in range(len(row) - 2):
                around = below[j + 1] + above[j + 1] + row[j + 2] + row[j]
                out[j + 1] = f32(2) * row[j + 1] - out[j + 1] + f32(0.2) * (around - f32(4) * row[j + 1])
    return grids[steps % 2]


def option_greeks(market, noise):
    steps, paths = noise.shape
    start, volatility, rate = market[0], market[1], market[2]
    dt, root = f32(1 / steps), f32(steps**-0.5)
    price = delta = vega = rho = 0.0
    for i in prange(paths):
        spot, walk, total, by_volatility, by_rate = start, f32(0), f32(0), f32(0), f32(0)
        for t in range(steps):
            spot *= np.exp((rate - volatility * volatility / f32(2)) * dt + volatility * root * noise[t, i])
            walk += root * noise[t, i] - volatility * dt
            total += spot * dt
            by_volatility += spot * walk * dt
            by_rate += spot * f32(t + 1) * dt * dt
        if total > 1:
            price += total - 1
            delta += total / start
            vega += by_volatility
            rho += by_rate - (total - 1)
    discount = np.exp(-rate) / paths
    return price * discount, np.array([delta * discount, vega * discount, rho * discount])


@serial
def mixture_sums(x, weights, means, variances, sums):
    components, dimensions = means.shape
    offsets, precisions = np.log(weights) - np.log(variances).sum(1) / f32(2), f32(1) / variances
    shares, counts, first, second = np.empty(components, f32), sums[0], sums[1], sums[2]
    for point in x:
        top, total = f32(-1e30), f32(0)
        for c in range(components):
            distance = f32(0)
            for d in range(dimensions):
                distance += (point[d] - means[c, d]) * (point[d] - means[c, d]) * precisions[c, d]
            shares[c] = offsets[c] - distance / f32(2)
            top = max(top, shares[c])
        for c in range(components):
            shares[c] = np.exp(shares[c] - top)
            total += shares[c]
        for c in range(components):
            share = shares[c] / total
            counts[c, 0] += share
            for d in range(dimensions):
                first[c, d] += share * point[d]
                second[c, d] += share * point[d] * point[d]


@serial
def mixture_from(sums, points):
    counts, first, second = sums.sum(0)
    means = first / counts[:, :1]
    return counts[:, 0] / points, means, second / counts[:, :1] - means * means


def mixture_em(x, weights, means, variances):
    sums = np.zeros((-(-len(x) // 1024), 3, len(means), x.shape[1]), f32)
    for part in prange(len(sums)):
        mixture_sums(x[part * 1024 : (part + 1) * 1024], weights, means, variances, sums[part])
    return mixture_from(sums, len(x))


@inlined
def multiply(out, a, b, rows, terms, columns):
    for i in range(rows):
        for j in range(columns):
            total = f32(0)
            for t in range(terms):
                total += a[i, t] * b[t, j]
            out[i, j] = total


@serial
def kalman_filter(out, x, cover, seen, move, observe, drift, noise):
    moved, product, s = np.empty(4, f32), np.empty((4, 4), f32), np.empty((2, 2), f32)
    for t in range(len(seen)):
        multiply(product, move, cover, 4, 4, 4)
        multiply(cover, product, move.T, 4, 4, 4)
        u, v = seen[t, 0], seen[t, 1]
        for i in range(4):
            moved[i] = 0
            for j in range(4):
                moved[i] += move[i, j] * x[j]
                cover[i, j] += drift[i, j]
            u, v = u - observe[0, i] * moved[i], v - observe[1, i] * moved[i]
        multiply(product, observe, cover, 2, 4, 4)
        multiply(s, product, observe.T, 2, 4, 2)
        a, b, c, d = (
            s[0, 0] + noise[0, 0],
            s[0, 1] + noise[0, 1],
            s[1, 0] + noise[1, 0],
            s[1, 1] + noise[1, 1],
        )
        inverse = f32(1) / (a * d - b * c)
        for i in range(4):
            first = (d * product[0, i] - b * product[1, i]) * inverse
            second = (a * product[1, i] - c * product[0, i]) * inverse
            x[i] = out[t, i] = moved[i] + first * u + second * v
            for j in range(4):
                cover[i, j] -= first * product[0, j] + second * product[1, j]


def kalman(x, cover, seen, move, observe, drift, noise):
    out = np.empty((len(seen), len(x), 4), f32)
    for i in prange(len(x)):
        kalman_filter(out[:, i], x[i].copy(), cover[i].copy(), seen[:, i], move, observe, drift, noise)
    return out


@inlined
def hamiltonian(q, p):
    total = f32(0)
    for d in range(10):
        stretch = q[d] - q[max(d - 1, 0)]
        total += q[d] * q[d] * (f32(1) + q[d] * q[d] / f32(20)) + stretch * stretch + p[d] * p[d]
    return total / f32(2)


def hamiltonian_chains(start, noise):
    squares = np.zeros(start.shape)
    for i in prange(len(start)):
        kept, q, p = start[i].copy(), np.empty(10, f32), np.empty(10, f32)
        for draw in noise[:, i]:
            for d in range(10):
                q[d], p[d] = kept[d], draw[d]
            before = hamiltonian(q, p)
            for _ in range(10):
                for d in range(10):
                    q[d] += f32(0.05) * p[d]
                for d in range(10):
                    pull = f32(3) * q[d] - q[max(d - 1, 0)] - q[min(d + 1, 9)]
                    p[d] -= f32(0.1) * (pull + q[d] * q[d] * q[d] / f32(10))
                for d in range(10):
                    q[d] += f32(0.05) * p[d]
            accepted = hamiltonian(q, p) - before < (draw[10] * draw[10] + draw[11] * draw[11]) / f32(2)
            for d in range(10):
                kept[d] = q[d] if accepted else kept[d]
                squares[i, d] += kept[d] * kept[d]
    return squares.sum(0) / (len(start) * len(noise))


def conjugate_gradients(data, indices, indptr, b, steps):
    x, r, p, q, square = np.zeros_like(b), b.copy(), b.copy(), np.empty_like(b), f32(b @ b)
    for _ in range(steps):
        curvature = after = 0.0
        for i in prange(len(b)):
            total = f32(0)
            for j in range(np.uint64(indptr[i]), np.uint64(indptr[i + 1])):
                total += data[j] * p[np.uint32(indices[j])]
            q[i] = total
            curvature += total * p[i]
        length = f32(square / curvature)
        for i in prange(len(b)):
            x[i] += length * p[i]
            r[i] -= length * q[i]
            after += r[i] * r[i]
        ratio, square = f32(after / square), f32(after)
        for i in prange(len(b)):
            p[i] = r[i] + ratio * p[i]
    return x


def gravity(positions, masses, steps):
    r, v = positions.T.copy(), np.zeros(positions.shape, f32)
    for _ in range(steps):
        x, y, z = r[0], r[1], r[2]
        for i in prange(len(masses)):
            ax = ay = az = f32(0)
            for j in range(len(masses)):
                dx, dy, dz = x[j] - x[i], y[j] - y[i], z[j] - z[i]
                square = dx * dx + dy * dy + dz * dz + f32(0.01)
                pull = masses[j] / (square * np.sqrt(square))
                ax, ay, az = ax + pull * dx, ay + pull * dy, az + pull * dz
            v[i, 0], v[i, 1], v[i, 2] = v[i, 0] + 0.01 * ax, v[i, 1] + 0.01 * ay, v[i, 2] + 0.01 * az
        for i in range(len(masses)):
            x[i], y[i], z[i] = x[i] + 0.01 * v[i, 0], y[i] + 0.01 * v[i, 1], z[i] + 0.01 * v[i, 2]
    return v


@serial
def means_of(x, nearest, clusters):
    sums, counts = np.zeros((clusters, x.shape[1])), np.zeros((clusters, 1))
    for i in range(len(x)):
        counts[nearest[i], 0] += 1
        for d in range(x.shape[1]):
            sums[nearest[i], d] += x[i, d]
    return (sums / counts).astype(f32)


def k_means(centres, x, numbers):
    nearest = np.empty(len(x), np.uint32)
    for _ in range(5):
        for i in prange(len(x)):
            least = f32(1e30)
            for c in range(len(numbers)):
                square = f32(0)
                for d in range(x.shape[1]):
                    square += (x[i, d] - centres[c, d]) * (x[i, d] - centres[c, d])
                if square < least:
                    least, nearest[i] = square, c
        centres = means_of(x, nearest, len(numbers))
    return centres


def ray_marching(rays, centres):
    out, c = np.empty(rays.shape[:2], f32), centres.T.copy()
    for i in prange(len(rays)):
        for j in range(len(rays)):
            depth = f32(0)
            for _ in range(24):
                x, y, z = depth * rays[i, j, 0], depth * rays[i, j, 1], depth * rays[i, j, 2]
                nearness = f32(1) / (f32(6) - depth)
                for ball in range(len(centres)):
                    dx, dy, dz = x - c[0, ball], y - c[1, ball], z - c[2, ball]
                    gap = np.sqrt(dx * dx + dy * dy + dz * dz) - f32(0.5)
                    nearness += f32(1) / (gap * gap + f32(0.5))
                depth += f32(0.1) / nearness
            out[i, j] = depth
    return out


def viterbi(start, emitted, moves):
    out = start.copy()
    for item in prange(len(out)):
        best, reached = out[item], np.empty(len(moves), f32)
        for t in range(len(emitted)):
            for j in range(len(moves)):
                reached[j] = -1e30
            for i in range(len(moves)):
                score, row = best[i], moves[i]
                for j in range(len(moves)):
                    reached[j] = max(reached[j], score + row[j])
            for j in range(len(moves)):
                best[j] = reached[j] + emitted[t, item, j]
    return out


def life(start, steps):
    n, grids = len(start), (start.copy(), start.copy())
    for step in range(steps):
        cells, after = grids[step % 2], grids[1 - step % 2]
        for i in prange(n):
            above, row, below, out = cells[(i + n - 1) % n], cells[i], cells[(i + 1) % n], after[i]
            sums = np.empty(n + 2, np.uint8)
            for j in range(n):
                sums[j + 1] = above[j] + row[j] + below[j]
            sums[0], sums[n + 1] = sums[n], sums[1]
            for j in range(n):
                total = np.uint8(sums[j] + sums[j + 1] + sums[j + 2])
                out[j] = (total == 3) | (total == 4) & row[j]
    return grids[steps % 2]


@serial
def soft_minimum(costs, potential):
    least, total = f32(1e30), f32(0)
    for j in range(len(costs)):
        least = min(least, costs[j] - potential[j])
    for j in range(len(costs)):
        total += np.exp(least - costs[j] + potential[j])
    return least - np.log(total / f32(len(costs)))


def sinkhorn(x, y, steps):
    n = len(x)
    costs, f, g = np.empty((2, n, n), f32), np.empty(n, f32), np.zeros(n, f32)
    for i in prange(n):
        for j in range(n):
            costs[0, i, j] = (x[i, 0] - y[j, 0]) ** 2 + (x[i, 1] - y[j, 1]) ** 2
            costs[1, i, j] = (x[j, 0] - y[i, 0]) ** 2 + (x[j, 1] - y[i, 1]) ** 2
    for _ in range(steps):
        for i in prange(n):
            f[i] = soft_minimum(costs[0, i], g)
        for j in prange(n):
            g[j] = soft_minimum(costs[1, j], f)
    return g
