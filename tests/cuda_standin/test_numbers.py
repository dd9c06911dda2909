"""CuPy on the stand-in against NumPy, so that a wrong answer elsewhere is not the stand-in's."""

import ml_dtypes
import numpy as np
import pytest

cuda_standin, cupy = pytest.importorskip("cuda_standin"), pytest.importorskip("cupy")

RNG = np.random.default_rng(0)
SPECIAL = [0, -0.0, 1, -1, 0.5, 2.5, -3.5, 1e4, np.inf, -np.inf, np.nan]
FLOATS = np.concatenate([RNG.standard_normal(500) * 3, SPECIAL])
TOLERANCE = {"f2": 2e-3, "f4": 2e-6, "f8": 1e-14, "c8": 1e-5, "c16": 1e-12}


def agree(function, *arrays, tolerance=0):
    with np.errstate(all="ignore"):
        expected = function(np, *arrays)
    actual = function(cupy, *map(cupy.asarray, arrays)).get()
    assert actual.dtype == expected.dtype
    if expected.dtype == ml_dtypes.bfloat16:
        actual, expected = actual.astype("f4"), expected.astype("f4")
    if tolerance:
        np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)
    else:
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8"])
@pytest.mark.parametrize(
    "name",
    ["exp", "log", "sin", "tan", "tanh", "arcsinh", "sqrt", "cbrt", "expm1", "rint", "floor"],
)
def test_functions_of_one_float(name, dtype):
    agree(lambda xp, x: getattr(xp, name)(x), FLOATS.astype(dtype), tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_sines_of_huge_angles(dtype):
    agree(lambda xp, x: xp.sin(x), (FLOATS * 1e20).astype(dtype), tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize("dtype", ["f2", "f4", "f8", ml_dtypes.bfloat16])
@pytest.mark.parametrize("name", ["add", "multiply", "divide", "maximum", "less"])
def test_arithmetic_is_exact(name, dtype):
    agree(
        lambda xp, x, y: getattr(xp, name)(x, y), FLOATS.astype(dtype), FLOATS[::-1].astype(dtype)
    )


@pytest.mark.parametrize("dtype", ["i1", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize(
    "name", ["multiply", "floor_divide", "remainder", "right_shift", "minimum"]
)
def test_integers(name, dtype):
    x = RNG.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, 500, dtype)
    agree(lambda xp, x, y: getattr(xp, name)(x, y), x, RNG.integers(1, 8, 500, dtype))


@pytest.mark.parametrize("source", ["f2", "f4", "f8", "i8"])
@pytest.mark.parametrize("target", ["?", "i1", "i8", "f2", "f4", "f8"])
def test_conversions(source, target):
    agree(lambda xp, x: x.astype(target), (FLOATS[:500] * 9).astype(source))


@pytest.mark.parametrize("axis", [None, 0, 1])
@pytest.mark.parametrize("name", ["sum", "max", "argmin", "var", "cumsum", "sort"])
def test_kernels_whose_threads_cooperate(name, axis):
    agree(lambda xp, x: getattr(xp, name)(x, axis=axis), RNG.random((37, 1100)), tolerance=1e-12)


@pytest.mark.parametrize("dtype", ["i8", "f2", "f4", "c16"])
@pytest.mark.parametrize("name", ["sum", "prod", "min", "max", "argmin", "argmax", "cumsum"])
def test_cub_takes_whole_arrays_and_rows(name, dtype):
    x = np.array([[1, -2, 2, 1], [2, -2, 1, -1]], dtype)
    with_nan = [np.where(x == 1, np.nan, x)] if dtype != "i8" else []
    for array in (x, *with_nan):
        with cuda_standin.counting() as queued:
            agree(lambda xp, a: getattr(a, name)(), array)
        assert any(label.startswith("library cub_") for label in queued)
    if name in ("sum", "prod", "min", "max"):
        agree(lambda xp, a: getattr(a, name)(axis=1), array)


@pytest.mark.parametrize("dtype", ["i4", "f4"])
def test_cubs_histogram(dtype):
    x = np.array([-1, 0, 1, 1, 2, 3, 4, 5], dtype)
    with cuda_standin.counting() as queued:
        agree(lambda xp, a: xp.histogram(a, xp.array([0, 1, 3, 4], dtype))[0], x)
    assert queued["library cub_histogram"] == 1


def test_cubs_block_reduction_is_compiled_from_its_own_headers():
    with cuda_standin.counting() as queued:
        agree(lambda xp, x: xp.nansum(x, axis=1), RNG.random((3, 700)), tolerance=1e-12)
    assert any("cupy_cub_" in label for label in queued)


def test_indexing_and_atomics():
    def scatter(xp, index, values):
        total = xp.zeros(7)
        xp.add.at(total, index, values)
        return xp.concatenate([total, values[index > 3], xp.bincount(index), xp.argsort(values)])

    agree(scatter, RNG.integers(0, 7, 3000), RNG.random(3000), tolerance=1e-12)


@pytest.mark.parametrize("dtype", list(TOLERANCE))
@pytest.mark.parametrize(
    "shapes", [[(5, 7), (7, 41)], [(3, 35, 7), (3, 7, 2)], [(2, 1, 3, 4), (5, 4, 6)]]
)
def test_products(shapes, dtype):
    arrays = [
        (RNG.random(shape) + ("c" in dtype and 1j * RNG.random(shape))).astype(dtype)
        for shape in shapes
    ]
    agree(lambda xp, a, b: a @ b, *arrays, tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize("out, code", [("f2", 2), ("f4", 0)])
def test_a_half_product_adds_to_its_result_before_it_rounds(out, code):
    a, b, c = cupy.array([2048, 1], "f2"), cupy.ones(2, "f2"), cupy.array([-2048], out)
    one, half, cublas = np.ones(1, "f4"), cupy.cuda.runtime.CUDA_R_16F, cupy.cuda.cublas
    cublas.gemmEx(
        *(cupy.cuda.get_cublas_handle(), 0, 0, 1, 1, 2, one.ctypes.data),
        *(a.data.ptr, half, 1, b.data.ptr, half, 2, one.ctypes.data, c.data.ptr, code, 1),
        *(cublas.CUBLAS_COMPUTE_32F, cublas.CUBLAS_GEMM_DEFAULT),
    )
    assert c.get()[0] == 1


@pytest.mark.parametrize("dtype", ["f8", "c16"])
@pytest.mark.parametrize("shape", [(4, 4), (3, 4, 4)])
def test_linear_algebra(shape, dtype):
    def linalg(name):
        return lambda xp, a: getattr(xp.linalg, name)(a)

    x = (RNG.random(shape) + ("c" in dtype and 1j * RNG.random(shape))).astype(dtype)
    x = x @ x.conj().swapaxes(-1, -2) + np.eye(4)
    for name in ("inv", "det", "cholesky"):
        agree(linalg(name), x, tolerance=1e-10)
    agree(lambda xp, a: xp.linalg.solve(a, a * a), x, tolerance=1e-10)
    agree(lambda xp, a: xp.matmul(*xp.linalg.qr(a)), x, tolerance=1e-10)
    for name in ("pinv", "eigvalsh"):
        agree(linalg(name), x.reshape(-1, 4, 4)[0], tolerance=1e-10)


@pytest.mark.parametrize("shape", [(4, 16), (3, 6, 7)])
@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft", "fft2", "ifftn", "rfftn"])
def test_fourier_transforms(name, shape):
    agree(lambda xp, x: getattr(xp.fft, name)(x), RNG.random(shape), tolerance=1e-11)


def test_random_draws_have_the_right_moments_and_repeat():
    for normal in (cupy.random.default_rng(1).standard_normal, cupy.random.standard_normal):
        drawn = normal(20_000).get()
        assert abs(drawn.mean()) < 0.05 and abs(drawn.std() - 1) < 0.05
    first, second = (cupy.random.default_rng(1).integers(3, 9, 500).get() for _ in range(2))
    assert (first == second).all() and set(first) == set(range(3, 9))
