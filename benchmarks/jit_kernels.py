"""NumPy code as scientists write it, for `benchmarks.jit`. Nothing here knows of the engine.

A kernel's class is "passes" if its time goes into passes over large arrays, and else "other".
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np


class Kernel(NamedTuple):
    function: Callable
    kind: str
    make_args: Callable  # Of a random generator.


KERNELS = {}


def kernel(kind, make_args):
    def register(function):
        KERNELS[function.__name__] = Kernel(function, kind, make_args)
        return function

    return register


@kernel("passes", lambda rng: (rng.random(1_000_000), 0.2, 20))
def heat_1d(u, alpha, steps):
    for _ in range(steps):
        u[1:-1] += alpha * (u[2:] - 2 * u[1:-1] + u[:-2])


@kernel("passes", lambda rng: (rng.random((700, 700)), rng.random((700, 700)), 10))
def jacobi_2d(a, b, steps):
    for _ in range(steps):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[:-2, 1:-1] + a[2:, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[:-2, 1:-1] + b[2:, 1:-1])


@kernel("passes", lambda rng: (rng.random((700, 700)), rng.random((700, 700)), 0.3, 12))
def wave_2d(u, u_old, courant, steps):
    for _ in range(steps):
        u_new = np.zeros_like(u)
        lap = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1]
        u_new[1:-1, 1:-1] = 2 * u[1:-1, 1:-1] - u_old[1:-1, 1:-1] + courant**2 * lap
        u_old, u = u, u_new
    return u


@kernel("passes", lambda rng: (rng.random((90, 90, 90)), 0.1, 8))
def heat_3d(t, k, steps):
    for _ in range(steps):
        inner = t[1:-1, 1:-1, 1:-1]
        t[1:-1, 1:-1, 1:-1] = inner + k * (
            (t[2:, 1:-1, 1:-1] - 2 * inner + t[:-2, 1:-1, 1:-1])
            + (t[1:-1, 2:, 1:-1] - 2 * inner + t[1:-1, :-2, 1:-1])
            + (t[1:-1, 1:-1, 2:] - 2 * inner + t[1:-1, 1:-1, :-2])
        )


@kernel("passes", lambda rng: (*(rng.random((600, 700)) for _ in range(3)), 15))
def fdtd(ez, hx, hy, steps):
    for n in range(steps):
        hx[:, :-1] -= 0.5 * (ez[:, 1:] - ez[:, :-1])
        hy[:-1, :] += 0.5 * (ez[1:, :] - ez[:-1, :])
        ez[1:, 1:] += 0.5 * (hy[1:, 1:] - hy[:-1, 1:] - hx[1:, 1:] + hx[1:, :-1])
        ez[300, 350] = np.sin(0.3 * n)


@kernel("passes", lambda rng: (rng.random((164, 164, 64)), rng.random((160, 160, 64))))
def horizontal_diffusion(phi, coeff):
    lap = 4 * phi[1:-1, 1:-1] - (phi[2:, 1:-1] + phi[:-2, 1:-1] + phi[1:-1, 2:] + phi[1:-1, :-2])
    fx = lap[1:, 1:-1] - lap[:-1, 1:-1]
    fx = np.where(fx * (phi[2:-1, 2:-2] - phi[1:-2, 2:-2]) > 0, 0, fx)
    fy = lap[1:-1, 1:] - lap[1:-1, :-1]
    fy = np.where(fy * (phi[2:-2, 2:-1] - phi[2:-2, 1:-2]) > 0, 0, fy)
    return phi[2:-2, 2:-2] - coeff * (fx[1:] - fx[:-1] + fy[:, 1:] - fy[:, :-1])


def ddx(f, h):
    return (f[1:-1, 2:] - f[1:-1, :-2]) / (2 * h)


def ddy(f, h):
    return (f[2:, 1:-1] - f[:-2, 1:-1]) / (2 * h)


def laplacian(f, h):
    return (f[1:-1, 2:] + f[1:-1, :-2] + f[2:, 1:-1] + f[:-2, 1:-1] - 4 * f[1:-1, 1:-1]) / h**2


def solve_pressure(p, source, h, sweeps):
    for _ in range(sweeps):
        old = p.copy()
        neighbours = old[1:-1, 2:] + old[1:-1, :-2] + old[2:, 1:-1] + old[:-2, 1:-1]
        p[1:-1, 1:-1] = (neighbours - h**2 * source) / 4
        p[:, 0], p[:, -1] = p[:, 1], p[:, -2]
        p[0, :], p[-1, :] = p[1, :], 0


@kernel("passes", lambda rng: (*(rng.random((600, 600)) for _ in range(3)), 0.01, 1e-4, 0.1))
def fluid_step(u, v, p, h, dt, nu):
    ui, vi = u[1:-1, 1:-1], v[1:-1, 1:-1]
    du = -ui * ddx(u, h) - vi * ddy(u, h) + nu * laplacian(u, h)
    dv = -ui * ddx(v, h) - vi * ddy(v, h) + nu * laplacian(v, h)
    u[1:-1, 1:-1] += dt * du
    v[1:-1, 1:-1] += dt * dv
    solve_pressure(p, (ddx(u, h) + ddy(v, h)) / dt, h, 20)
    u[1:-1, 1:-1] -= dt * ddx(p, h)
    v[1:-1, 1:-1] -= dt * ddy(p, h)
    u[-1, :] = 1


@kernel("passes", lambda rng: (rng.random((512, 512)), rng.random((512, 512)) / 4, 0.04, 0.06, 10))
def gray_scott(u, v, feed, kill, steps):
    for _ in range(steps):
        lu = np.roll(u, 1, 0) + np.roll(u, -1, 0) + np.roll(u, 1, 1) + np.roll(u, -1, 1) - 4 * u
        lv = np.roll(v, 1, 0) + np.roll(v, -1, 0) + np.roll(v, 1, 1) + np.roll(v, -1, 1) - 4 * v
        uvv = u * v * v
        u += 0.16 * lu - uvv + feed * (1 - u)
        v += 0.08 * lv + uvv - (feed + kill) * v
    return u, v


class Oscillators:
    def __init__(self, rng, count):
        self.x, self.v = rng.standard_normal((2, count))
        self.stiffness = 1 + rng.random(count)
        self.time, self.energies = 0.0, []

    @kernel("passes", lambda rng: (Oscillators(rng, 500_000), 0.01, 10))
    def oscillators(self, dt, steps):
        for _ in range(steps):
            force = -self.stiffness * self.x - 0.1 * self.x * self.x**2 - 0.05 * self.v
            self.v += dt * force
            self.x += dt * self.v
            self.time += dt
            self.energies.append(0.5 * np.sum(self.v**2 + self.stiffness * self.x**2))


@kernel("passes", lambda rng: (rng.integers(1, 1000, (450, 450), np.int32),))
def shortest_paths(dist):
    for k in range(len(dist)):
        dist[:] = np.minimum(dist, np.add.outer(dist[:, k], dist[k, :]))


@kernel("passes", lambda rng: (rng.random((1200, 3)), rng.random((1200, 3))))
def pairwise_distances(a, b):
    return np.sqrt(((a[:, None, :] - b[None, :, :]) ** 2).sum(axis=-1))


@kernel("passes", lambda rng: (rng.standard_normal((1200, 3)), rng.random(1200), 0.01))
def nbody_forces(pos, mass, softening):
    x, y, z = pos[:, 0:1], pos[:, 1:2], pos[:, 2:3]
    dx, dy, dz = x.T - x, y.T - y, z.T - z
    weight = mass * (dx**2 + dy**2 + dz**2 + softening**2) ** -1.5
    ax, ay, az = (dx * weight).sum(axis=1), (dy * weight).sum(axis=1), (dz * weight).sum(axis=1)
    return mass[:, None] * np.stack([ax, ay, az], axis=1)


@kernel("passes", lambda rng: (rng.standard_normal((32, 8, 192, 192), np.float32),))
def softmax(x):
    e = np.exp(x - x.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True)


@kernel("passes", lambda rng: (rng.random((8192, 768), "f"), *rng.random((2, 768), "f")))
def layer_norm(x, gain, bias):
    mean = x.mean(axis=-1, keepdims=True)
    variance = ((x - mean) ** 2).mean(axis=-1, keepdims=True)
    return gain * (x - mean) / np.sqrt(variance + 1e-5) + bias


def normal_cdf(x):
    k = 1 / (1 + 0.2316419 * np.abs(x))
    series = 0.31938153 + k * (-0.35656378 + k * (1.78147794 + k * (-1.82125598 + k * 1.33027443)))
    tail = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi) * k * series
    return np.where(x > 0, 1 - tail, tail)


@kernel("passes", lambda rng: (*rng.uniform(10, 50, (2, 10**6)), 1 + rng.random(10**6), 0.02, 0.3))
def black_scholes(spot, strike, years, rate, sigma):
    d1 = (np.log(spot / strike) + (rate + sigma**2 / 2) * years) / (sigma * np.sqrt(years))
    d2 = d1 - sigma * np.sqrt(years)
    discounted = strike * np.exp(-rate * years)
    call = spot * normal_cdf(d1) - discounted * normal_cdf(d2)
    return call, call - spot + discounted


@kernel("passes", lambda rng: tuple(rng.uniform(-80, 80, (4, 1_000_000))))
def great_circle(lat1, lon1, lat2, lon2):
    phi1, phi2 = np.radians(lat1), np.radians(lat2)
    across = np.cos(phi1) * np.cos(phi2) * np.sin(np.radians(lon2 - lon1) / 2) ** 2
    return 2 * 6371 * np.arcsin(np.sqrt(np.sin((phi2 - phi1) / 2) ** 2 + across))


@kernel("passes", lambda rng: (*rng.integers(0, 1000, (2, 2000, 2000)), 7, 3))
def integer_arithmetic(a, b, scale, shift):
    mixed = np.clip(a, 10, 900) * scale + b * b - (a >> shift)
    return (mixed ^ (b << 2)) % 1009 + (a & 15)


@kernel("passes", lambda rng: (rng.integers(0, 2, (1500, 1500), np.uint8), 15))
def game_of_life(board, generations):
    for _ in range(generations):
        above = board[:-2, :-2] + board[:-2, 1:-1] + board[:-2, 2:]
        below = board[2:, :-2] + board[2:, 1:-1] + board[2:, 2:]
        count = above + below + board[1:-1, :-2] + board[1:-1, 2:]
        board[1:-1, 1:-1] = (count == 3) | ((board[1:-1, 1:-1] == 1) & (count == 2))
    return board


@kernel("passes", lambda rng: (rng.integers(0, 256, (1440, 2560, 3), np.uint8), 40))
def image_filters(image, threshold):
    rgb = image.astype(np.int32)
    grey = (77 * rgb[..., 0] + 150 * rgb[..., 1] + 29 * rgb[..., 2]) >> 8
    blurred = (grey[:, :-2] + 2 * grey[:, 1:-1] + grey[:, 2:]) // 4
    blurred = (blurred[:-2] + 2 * blurred[1:-1] + blurred[2:]) // 4
    gx, gy = blurred[1:-1, 2:] - blurred[1:-1, :-2], blurred[2:, 1:-1] - blurred[:-2, 1:-1]
    edges = np.abs(gx) + np.abs(gy)
    return np.where(edges > threshold, np.clip(2 * edges, 0, 255), 0).astype(np.uint8)


@kernel("passes", lambda rng: (500, 400, 30))
def mandelbrot(width, height, iterations):
    c = np.linspace(-2, 0.6, width) + 1j * np.linspace(-1.2, 1.2, height)[:, None]
    z, counts = np.zeros_like(c), np.zeros(c.shape, int)
    for n in range(iterations):
        inside = np.abs(z) < 2
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return counts


@kernel("passes", lambda rng: (rng.random((2200, 2200)), *rng.random((2, 2200)), 0.5))
def rank_two_update(a, x, y, alpha):
    a += alpha * (np.outer(x, y) + np.outer(y, x))


@kernel("passes", lambda rng: (rng.random((40_000, 16)), rng.random((12, 16))))
def kmeans_step(points, centres):
    labels = ((points[:, None] - centres) ** 2).sum(axis=2).argmin(axis=1)
    return labels, np.array([points[labels == k].mean(axis=0) for k in range(len(centres))])


@kernel("passes", lambda rng: (rng.random((20_000, 300)),))
def standardize_columns(table):
    scores = (table - table.mean(axis=0)) / table.std(axis=0)
    scores[np.abs(scores) > 1.5] = 0
    return scores


@kernel("other", lambda rng: (*rng.random((3, 900, 900)), 1.5, 0.5))
def matrix_products(a, b, c, alpha, beta):
    c[:] = alpha * a @ b @ a.T + beta * c


def positive_definite(rng, size):
    a = rng.random((size, size))
    return a + a.T + 2 * size * np.eye(size)


@kernel("other", lambda rng: (positive_definite(rng, 1500), rng.random(1500), 50))
def power_iteration(a, x, steps):
    for _ in range(steps):
        y = a @ x
        x = y / np.linalg.norm(y)
    return x @ a @ x, x


@kernel("other", lambda rng: (np.tril(positive_definite(rng, 1500)), rng.random((10, 1500))))
def triangular_solves(lower, right_sides):
    solutions = np.zeros_like(right_sides)
    for b, x in zip(right_sides, solutions, strict=True):
        for i in range(len(b)):
            x[i] = (b[i] - lower[i, :i] @ x[:i]) / lower[i, i]
    return solutions


@kernel("other", lambda rng: (positive_definite(rng, 250),))
def cholesky_by_rows(a):
    for i in range(len(a)):
        for j in range(i):
            a[i, j] = (a[i, j] - np.dot(a[i, :j], a[j, :j])) / a[j, j]
        a[i, i] = np.sqrt(a[i, i] - np.dot(a[i, :i], a[i, :i]))
    return np.tril(a)


@kernel("other", lambda rng: (positive_definite(rng, 400),))
def lu_in_place(a):
    for k in range(len(a) - 1):
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])


@kernel("other", lambda rng: (rng.random((100, 100)), 6))
def gauss_seidel(u, sweeps):
    rows, columns = u.shape
    for _ in range(sweeps):
        for i in range(1, rows - 1):
            for j in range(1, columns - 1):
                u[i, j] = 0.25 * (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1])


@kernel("other", lambda rng: tuple(rng.integers(0, 4, (2, 220))))
def edit_distance(a, b):
    table = np.zeros((len(a) + 1, len(b) + 1), int)
    table[:, 0], table[0, :] = np.arange(len(a) + 1), np.arange(len(b) + 1)
    for i in range(1, len(a) + 1):
        for j in range(1, len(b) + 1):
            change = table[i - 1, j - 1] + (a[i - 1] != b[j - 1])
            table[i, j] = min(table[i - 1, j] + 1, table[i, j - 1] + 1, change)
    return table[-1, -1]


def lorenz(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@kernel("other", lambda rng: (rng.random(3), 0.001, 3000))
def runge_kutta(state, dt, steps):
    for _ in range(steps):
        k1 = lorenz(state)
        k2 = lorenz(state + dt / 2 * k1)
        k3 = lorenz(state + dt / 2 * k2)
        k4 = lorenz(state + dt * k3)
        state = state + dt / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
    return state
