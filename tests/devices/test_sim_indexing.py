"""The simulator wraps an array of indices round, as CuPy does."""

import numpy as np
import pytest

import anabranch as ab

xp = ab.Device("sim:0").xp
MASK = np.eye(3, 4, dtype=bool)[:, [0, 3, 3, 3]]


def assign(xp, x, index):
    x[:, index] = -1


# Each indexes an axis of the size beside it, in an array of shape (3, 4, 5).
USES = {
    "a subscript": (3, lambda xp, x, i: x[i]),
    "a subscript of no dimensions": (3, lambda xp, x, i: x[i[0, ...]]),
    "after a slice and a new axis": (4, lambda xp, x, i: x[1:, None, i]),
    "after an ellipsis": (5, lambda xp, x, i: x[..., i]),
    "after an integer": (4, lambda xp, x, i: x[1, i]),
    "after a mask": (5, lambda xp, x, i: x[xp.asarray(MASK), i]),
    "a list": (4, lambda xp, x, i: x[:, i.tolist()]),
    "a host array": (4, lambda xp, x, i: x[:, ab.to_host(i)]),
    "an assignment": (4, assign),
    "take": (4, lambda xp, x, i: xp.take(x, i, axis=-2)),
    "take, flat": (60, lambda xp, x, i: xp.take(x, i)),
    "the method take": (5, lambda xp, x, i: x.take(i, 2)),
    "take_along_axis": (4, lambda xp, x, i: xp.take_along_axis(x, i[None, :, None], 1)),
    "take_along_axis, flat": (60, lambda xp, x, i: xp.take_along_axis(x, i, None)),
    "put_along_axis": (5, lambda xp, x, i: xp.put_along_axis(x, i[None, None], -1, 2)),
    "put": (60, lambda xp, x, i: xp.put(x, i, -1)),
    "the method put": (60, lambda xp, x, i: x.put(i, -1)),
    "add.at": (3, lambda xp, x, i: xp.add.at(x, i, 1)),
    "maximum.at": (4, lambda xp, x, i: xp.maximum.at(x, (slice(None), i), 99)),
}


@pytest.mark.parametrize(("size", "use"), USES.values(), ids=USES)
@pytest.mark.parametrize("index", [[61, -62], np.array([127, -128], np.int8), np.uint8([255, 1])])
def test_an_array_of_indices_wraps_round(size, use, index):
    index, host = np.asarray(index), np.arange(60.0).reshape(3, 4, 5)
    x = xp.asarray(host)
    got = ab.to_host(use(xp, x, xp.asarray(index)))
    np.testing.assert_equal(got, use(np, host, index.astype(int) % size))
    np.testing.assert_equal(ab.to_host(x), host)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, i: x[3],
        lambda x, i: x[i, 3],
        lambda x, i: x[i, i, i],
        lambda x, i: x[:0][i],
        lambda x, i: x[:0].take(i, 0),
        lambda x, i: x[i * 1.0],
        lambda x, i: xp.put(x, i + 9, 1, mode="raise"),
    ],
)
def test_what_cupy_checks_on_the_host_raises_at_once(use):
    with pytest.raises(IndexError):
        use(xp.ones((3, 3)), xp.asarray([0]))
