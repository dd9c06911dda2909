"""Seeded functions of NumPy's exact operators, and operands of many layouts that may overlap."""

import numpy as np

DTYPES = ["f8", "f8", "f4", "i8", "i4", "i2", "i1", "u1", "u2", "u4", "u8", "?"]
BINARY = [np.add, np.subtract, np.multiply] * 3 + [np.divide, np.maximum, np.minimum, np.less]
BINARY += [np.floor_divide, np.remainder, np.left_shift, np.right_shift, np.bitwise_and, np.equal]
BINARY += [np.bitwise_or, np.bitwise_xor, np.greater_equal, np.logical_and, np.logical_xor]
UNARY = [np.negative, np.abs, np.invert, np.square, np.sign, np.logical_not, np.isfinite, np.trunc]
REDUCTIONS = [np.sum, np.sum, np.mean, np.max, np.min, np.any, np.all, np.count_nonzero]
ENDINGS = ["value", "assign", "update", "mask", "pick", "total", "rows", "several"]
LITERALS = [(number, number) for number in (2, 5, -1, 0.5)]
SHAPE = (18, 35, 67)


def values(rng, dtype, shape, is_tame=False):
    """Tame floats are multiples of a quarter, whose sums are exact in any order."""
    dtype = np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.6
    if dtype.kind == "f":
        edges = [0, np.nan, np.inf, -np.inf, np.finfo(dtype).max]
        plain = rng.integers(-8, 9, shape) / 4 if is_tame else rng.standard_normal(shape) * 9
    else:
        edges = [np.iinfo(dtype).min, np.iinfo(dtype).max, 0, dtype.itemsize * 8]
        plain = rng.integers(-9 * (dtype.kind == "i"), 10, shape)
    rare = rng.choice(np.array(edges, dtype), shape)
    return np.where(rng.random(shape) < 0.03 * (not is_tame), rare, plain.astype(dtype))


class Case:
    """`function(target, a, b, c, count, scale)` may write `target`."""

    def __init__(self, seed, is_portable=False):
        """A portable one turns no float into an integer, which differs by the processor."""
        rng = np.random.default_rng(seed)
        self.seed, self.ending = seed, ENDINGS[seed % len(ENDINGS)]
        main = rng.choice(DTYPES)
        self.dtypes = [main, main, rng.choice([main, rng.choice(DTYPES)]), rng.choice(DTYPES)]
        self.is_portable = is_portable
        self.sums = self.ending in ("total", "rows", "several")

    def function(self, target, a, b, c, count, scale):
        rng = np.random.default_rng(self.seed)
        if self.ending == "pick":
            picked = target[target > 1] + a[target > 1]
            target[target > 1] = self._storable(
                self._grow(rng, [picked], [(count, 1), (2, 2)], 3)[-1], target
            )
            return None
        made = self._grow(rng, [c, b, a], [(count, 1), (scale, 1.0), *LITERALS], rng.integers(2, 9))
        if self.seed % 3 == 0:
            shifted = np.roll(a, (1, -40), tuple(map(int, rng.permutation(3)[:2])))
            made.append(np.maximum(shifted, made[-1]))
        if self.seed % 5 == 0 and np.can_cast(b.dtype, made[-1].dtype):
            made[-1] *= b
        last, reduce = made[-1], REDUCTIONS[rng.integers(len(REDUCTIONS))]
        axis = [None, 0, 1, 2, -1, (0, 1), (1, 2), (0, 2)][rng.integers(8)]
        keepdims = bool(rng.integers(2))
        if reduce is np.count_nonzero and self.is_portable:  # CuPy's has no `keepdims`.
            reduce = np.sum
        if self.ending == "assign":
            target[...] = self._storable(last, target)
        elif self.ending == "update" and np.can_cast(last.dtype, target.dtype, "same_kind"):
            target += last
        elif self.ending == "update":
            np.less(last, a, out=target)
        elif self.ending == "mask":
            target[last > 1] = count if keepdims else 1
        elif self.ending == "total":
            return reduce(last, axis=axis, keepdims=keepdims)
        elif self.ending == "rows":
            total = reduce(last, axis=-1, keepdims=keepdims)
            return total * 2.0 + (a if keepdims else b[..., 0]), last
        elif self.ending == "several" and keepdims:
            target[...] = self._storable(last, target)
            return made[-2]
        elif self.ending == "several":
            return made[-2], reduce(last, axis=axis), np.max(made[-2], axis=axis)
        return last if self.ending == "value" else None

    def _grow(self, rng, made, pairs, steps):
        """Each step reads the last. One that NumPy refuses, or makes halves of, is skipped."""
        stand_ins = {
            id(number): sample for number, sample in pairs
        }  # A traced one must not be read.
        numbers = [number for number, _ in pairs]
        while steps:
            x, y = made[-1], [*made, *made, *numbers][rng.integers(2 * len(made) + len(numbers))]
            z, kind = made[rng.integers(len(made))], rng.integers(10)
            if kind < 6:
                function, args = BINARY[rng.integers(len(BINARY))], [x, y][:: rng.choice([1, -1])]
            elif kind < 8:
                function, args = UNARY[rng.integers(len(UNARY))], [x]
            elif kind < 9:
                function, args = [(np.where, [z, x, y]), (np.clip, [x, 1, 7])][rng.integers(2)]
            else:
                to = np.empty(0, rng.choice(DTYPES))
                function, args = lambda x, to=to: self._storable(x, to).astype(to.dtype), [x]
            samples = [
                np.ones(1, v.dtype) if hasattr(v, "dtype") else stand_ins.get(id(v), v)
                for v in args
            ]
            try:
                is_fit = function(*samples).dtype != np.float16
            except (TypeError, OverflowError):
                is_fit = False
            if is_fit:
                made.append(function(*args))
                steps -= 1
        return made

    def _storable(self, x, target):
        is_truncated = x.dtype.kind == "f" and target.dtype.kind in "iu"
        return x > 0 if self.is_portable and is_truncated else x

    def operands(self, layout, seed=0, place=lambda array: array):
        """The same for the same arguments. Also the array that the target is a view of."""
        rng, shape = np.random.default_rng(seed), _SHAPES.get(layout, SHAPE)
        padded = [n + 2 for n in shape]
        base, *others = (place(values(rng, dtype, padded, self.sums)) for dtype in self.dtypes)
        inside = (slice(1, -1),) * 3
        target, (a, b, c) = base[inside], (other[inside] for other in others)
        match layout:
            case "dense" | "long" | "short":
                a, b, c = a.copy(), b.copy(), c.copy()
            case "same":
                a = base[inside]
            case "shifted":
                a = base[:-2, 2:, 1:-1]
            case "reversed":
                a = target[::-1, :, ::-1]
            case "row of the target":
                a, c = target[3:4, 2:3], c[:, :, :1]
            case "interleaved":
                target, a, b, c = target[::2], target[1::2], b[::2], c[::2]
            case "broadcast":
                b, c = b[:1], c[:, :1, :1]
            case "fortran":
                target, a, b, c = target.T, a.T, b.T, c.T
            case "permuted":
                target, a, b, c = (x.transpose(1, 2, 0) for x in (target, a, b, c))
            case "mixed orders":
                b = b.copy("F")
            case "mismatched":
                a = a[:, 1:]
            case "narrow target":
                target = target[:, :1]
        count = {"large count": 70_000, "huge count": 1 << 70}.get(layout, 3)
        return (target, a, b, c, count, 1.5), base


_SHAPES = {"long": (1, 2, 150_001), "short": (150, 140, 3), "empty": (9, 0, 5000)}
_SHAPES |= {"ones": (40_000, 1, 1)}
# Most of these need no kernel but that of the first.
COMMON_LAYOUTS = ["sliced", "dense", "same", "shifted", "interleaved", "fortran", "mismatched"]
COMMON_LAYOUTS += ["narrow target", "empty", "large count", "huge count"]
LAYOUTS = [*COMMON_LAYOUTS, "reversed", "row of the target", "broadcast", "permuted", "long"]
LAYOUTS += ["mixed orders", "short", "ones"]


def outcome(run, operands):
    try:
        with np.errstate(all="ignore"):
            return run(*operands)
    except (ValueError, IndexError, OverflowError) as error:
        return type(error)


def assert_alike(actual, expected, is_exact):
    if expected is None or isinstance(expected, type):
        assert actual is expected
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair, is_exact)
    elif is_exact or np.result_type(expected).kind != "f":
        np.testing.assert_array_equal(actual, expected, strict=True)
    else:
        assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
        scale = np.abs(expected, where=np.isfinite(expected), out=np.zeros_like(expected)).max(
            initial=1
        )
        tolerance = 500 * np.finfo(expected.dtype).eps
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance * scale)
