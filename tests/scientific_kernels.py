"""Kernels as scientists write them, with no thought for the tracer. Each takes a square matrix."""

import numpy as np

KERNELS = []
WEIGHTS = np.array([[1.0, 2, 1], [2, 4, 2], [1, 2, 1]]) / 16
PALETTE = np.linspace(0, 1, 48).reshape(16, 3)
VELOCITIES = np.array([[0, 0], [1, 0], [0, 1], [-1, 0], [0, -1]])


def kernel(fn):
    KERNELS.append(fn)
    return fn


@kernel
def jacobi_2d(a):
    b = np.zeros(a.shape)
    for _ in range(3):
        b[1:-1, 1:-1] = 0.25 * (a[1:-1, :-2] + a[1:-1, 2:] + a[2:, 1:-1] + a[:-2, 1:-1])
        a[1:-1, 1:-1] = 0.25 * (b[1:-1, :-2] + b[1:-1, 2:] + b[2:, 1:-1] + b[:-2, 1:-1])
    return a


@kernel
def floyd_warshall(path):
    for k in range(path.shape[0]):
        path[:] = np.minimum(path, np.add.outer(path[:, k], path[k]))
    return path


@kernel
def softmax(x):
    x = np.asarray(x)
    e = np.exp(x - np.max(x, axis=-1, keepdims=True))
    return e / np.sum(e, axis=-1, keepdims=True)


@kernel
def convolution(image):
    n = image.shape[0] - 2
    out = np.empty((n, n), dtype=np.float32)
    for i in range(n):
        for j in range(n):
            out[i, j] = np.sum(image[i : i + 3, j : j + 3] * WEIGHTS)
    return out


@kernel
def forward_substitution(lower):
    n = len(lower)
    x = np.zeros(n)
    for i in range(n):
        x[i] = (1 - lower[i, :i] @ x[:i]) / lower[i, i]
    return x


@kernel
def cholesky(a):
    a = a @ a.T + np.eye(len(a))
    lower = np.zeros(a.shape)
    for j in range(len(a)):
        lower[j, j] = np.sqrt(a[j, j] - np.dot(lower[j, :j], lower[j, :j]))
        lower[j + 1 :, j] = (a[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j]) / lower[j, j]
    return lower


@kernel
def gram_schmidt(a):
    n = a.shape[1]
    q, r = np.zeros_like(a), np.zeros((n, n), dtype=a.dtype)
    for k in range(n):
        r[k, k] = np.sqrt(np.dot(a[:, k], a[:, k]))
        q[:, k] = a[:, k] / r[k, k]
        for j in range(k + 1, n):
            r[k, j] = np.dot(q[:, k], a[:, j])
            a[:, j] -= q[:, k] * r[k, j]
    return q, r


@kernel
def correlation(data):
    m = data.shape[1]
    data = (data - data.mean(axis=0)) / (np.sqrt(m) * data.std(axis=0))
    corr = np.eye(m, dtype=data.dtype)
    for i in range(m - 1):
        corr[i + 1 :, i] = corr[i, i + 1 :] = data[:, i] @ data[:, i + 1 :]
    return corr


@kernel
def thomas(system):
    a, b, c, d = system[0], system[1] + 4, system[2], system[3]
    n = len(d)
    ccol, dcol = np.ndarray((n,)), np.ndarray((n,))
    ccol[0], dcol[0] = c[0] / b[0], d[0] / b[0]
    for k in range(1, n):
        divided = 1.0 / (b[k] - ccol[k - 1] * a[k])
        ccol[k], dcol[k] = c[k] * divided, (d[k] - dcol[k - 1] * a[k]) * divided
    for k in range(n - 2, -1, -1):
        dcol[k] -= ccol[k] * dcol[k + 1]
    return dcol


def _accelerations(pos):
    offsets = pos[None] - pos[:, None]
    return (offsets * ((offsets**2).sum(-1, keepdims=True) + 0.1) ** -1.5).sum(1)


@kernel
def n_body(state):
    pos, vel = state[:, :3], state[:, 3:6]
    energy = np.ndarray(3, dtype=np.float64)
    for step in range(3):
        vel += _accelerations(pos) * 0.01
        pos += vel * 0.01
        energy[step] = 0.5 * np.sum(vel**2)
    return energy


def _build_source(b, u):
    b[1:-1, 1:-1] = (u[1:-1, 2:] - u[1:-1, :-2]) / 2 - ((u[2:, 1:-1] - u[:-2, 1:-1]) / 2) ** 2


def _solve_pressure(p, b):
    for _ in range(3):
        pn = p.copy()
        around = pn[1:-1, 2:] + pn[1:-1, :-2] + pn[2:, 1:-1] + pn[:-2, 1:-1]
        p[1:-1, 1:-1] = (around - b[1:-1, 1:-1]) / 4
        p[:, -1], p[-1, :] = p[:, -2], 0


@kernel
def cavity_flow(u):
    b, p = np.zeros(u.shape), np.zeros(u.shape)
    _build_source(b, u)
    _solve_pressure(p, b)
    return p


@kernel
def wave_equation(source):
    before, now, after = (np.zeros(source.shape[1]) for _ in range(3))
    for row in source:
        after[1:-1] = 2 * now[1:-1] - before[1:-1] + 0.25 * np.diff(now, 2) + row[1:-1]
        before, now, after = now, after, before
    return now


@kernel
def mandelbrot(x):
    c = 2 * x + 1j * x.T - 1
    counts, z = np.zeros(c.shape, dtype=np.int64), np.zeros(c.shape, dtype=np.complex128)
    for n in range(4):
        inside = np.less(abs(z + c), 2)
        counts[inside] = n
        z[inside] = z[inside] ** 2 + c[inside]
    return z, counts


def _lorenz(state):
    x, y, z = state
    return np.array([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z])


@kernel
def midpoint_rule(starts):
    path = np.empty((4, 3))
    path[0] = starts[0, :3]
    for i in range(3):
        path[i + 1] = path[i] + 0.01 * _lorenz(path[i] + 0.005 * _lorenz(path[i]))
    return path


@kernel
def colour_map(image):
    return PALETTE[np.clip(image * 16, 0, 15).astype(int)]


@kernel
def k_means_step(points):
    labels = ((points[:, None] - points[None, :3]) ** 2).sum(-1).argmin(1)
    sums, counts = np.zeros((3, points.shape[1])), np.zeros(3)
    np.add.at(sums, labels, points)
    for label in labels:
        counts[label] += 1
    return sums / counts[:, None]


@kernel
def one_hot(scores):
    hot = np.zeros(scores.shape)
    hot[np.arange(len(scores)), scores.argmax(1)] = 1
    return hot


@kernel
def lattice_streaming(density):
    f = np.ones((5, *density.shape))
    for i, (dx, dy) in enumerate(VELOCITIES):
        f[i] *= np.roll(density, (dx, dy), axis=(0, 1))
    return f.sum(0)


@kernel
def warping_distance(series):
    a, b = np.asarray(series[0], dtype=float), np.asarray(series[1], dtype=float)
    cost = np.full((5, 5), np.inf)
    cost[0, 0] = 0
    for i in range(1, 5):
        for j in range(1, 5):
            cheapest = np.min([cost[i - 1, j], cost[i, j - 1], cost[i - 1, j - 1]])
            cost[i, j] = abs(a[i] - b[j]) + cheapest
    return cost[-1, -1]


@kernel
def spectral_derivative(u):
    k = np.fft.fftfreq(len(u)) * 2j * np.pi
    return np.fft.ifft(k * np.fft.fft(u)).real


@kernel
def escape_time(x):
    steps = 0
    while np.abs(x).max() < 100:
        x, steps = x * x + 1, steps + 1
    return steps


@kernel
def selection(x):
    best = np.zeros(len(x))
    for i, row in enumerate(x):
        best[i] = max(row[0], row[1])
    return best
