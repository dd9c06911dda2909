"""What comparing single calls with PyTorch cannot show: failures, and what needs SciPy."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest

import anabranch as ab
from tests.rigs import require_gpu

REGULAR, SINGULAR = np.diag([1, 4, 16]).astype("f4"), np.diag([1, 0, 16]).astype("f4")


@pytest.fixture(params=["cpu", "sim:0", "cuda:0"])
def device(request):
    if request.param == "cuda:0":
        require_gpu()
    return request.param


def compiled(engine, device, overload, inputs, *settings):
    graph = ab.Graph()
    operands = [graph.input(f"x{n}") for n in range(inputs)]
    graph.output(graph.call(f"torch.ops.aten.{overload}.default", *operands, *settings))
    return engine.compile(graph, device=device)


@pytest.mark.parametrize(
    ("name", "others", "diagonal"),
    [
        ("cholesky", [], [1, 2, 4]),
        ("inv", [], [1, 1 / 4, 1 / 16]),
        ("solve", [REGULAR[None]], [1, 1, 1]),
    ],
)
def test_a_status_takes_the_place_of_an_error(engine, device, name, others, diagonal):
    arrays = [np.stack([REGULAR, SINGULAR, REGULAR]), *others]
    results, status = ab.to_host(
        compiled(engine, device, f"linalg_{name}_ex", len(arrays))(*arrays)
    )
    assert status.tolist() == [0, 2 if device == "cpu" or name == "cholesky" else 3, 0]
    np.testing.assert_allclose(results[::2], [np.diag(diagonal)] * 2)
    with pytest.raises(np.linalg.LinAlgError):
        ab.to_host(compiled(engine, device, f"linalg_{name}", len(arrays))(*arrays))


def test_a_zero_on_a_triangles_diagonal_is_no_error(engine, device):
    solve = compiled(engine, device, "linalg_solve_triangular", 2, True)
    solutions = ab.to_host(solve(np.stack([SINGULAR, REGULAR]), np.ones((3, 1), "f4")))
    assert not np.isfinite(solutions[0, 1, 0])
    assert solutions[1].ravel().tolist() == [1, 1 / 4, 1 / 16]


@pytest.mark.parametrize("size", [5, 70])
@pytest.mark.parametrize(("in_matrix", "value"), [(True, 0), (True, np.nan), (False, np.inf)])
def test_a_triangular_solve_is_causal(engine, device, size, in_matrix, value):
    """As in linear attention, where the rows of padding come last and may hold anything."""
    lower, totals = np.tri(size), np.arange(1.0, size + 1)[:, None].repeat(2, 1)
    (lower if in_matrix else totals)[-2, -2] = value
    expected = np.ones((size, 2))
    expected[-2:, : 1 + in_matrix] = np.nan
    solve = compiled(engine, device, "linalg_solve_triangular", 2, False)
    np.testing.assert_array_equal(ab.to_host(solve(lower, totals)), expected)


def test_a_matrix_with_nan_has_an_infinite_condition_number(engine, device):
    matrices = np.stack([REGULAR, REGULAR * np.nan])
    found = ab.to_host(compiled(engine, device, "linalg_cond", 1, 1)(matrices))
    assert found.tolist() == [16, np.inf]


def test_a_long_sum_across_memory_does_not_drift(engine, device):
    tenths = np.full((40_000, 2), 0.1, "f4")
    total = compiled(engine, device, "linalg_vecdot", 2, 0)(tenths, np.ones_like(tenths))
    np.testing.assert_allclose(ab.to_host(total), 4000, rtol=1e-6)


def test_lu_without_pivoting_keeps_the_rows_in_place(engine):
    factor = compiled(engine, "sim:0", "linalg_lu", 1, False)
    P, L, U = ab.to_host(factor(np.array([[1.0, 2], [3, 4]])))
    assert (P.size, L.tolist(), U.tolist()) == (0, [[1, 0], [3, 1]], [[1, 2], [0, -2]])


@pytest.mark.parametrize("overload", ["special_airy_ai", "linalg_ldl_factor"])
def test_compile_refuses_what_a_device_lacks(engine, overload):
    with pytest.raises(
        ab.GraphError, match=f"{overload}.*cannot run on sim:0.*compile it for 'cpu'"
    ):
        compiled(engine, "sim:0", overload, 1)


def test_scipy_is_needed_only_by_compiling_an_operator_that_uses_it():
    script = """
        import sys, numpy as np, anabranch as ab

        def compiled(overload):
            graph = ab.Graph()
            graph.output(graph.call(f"torch.ops.aten.{overload}.default", graph.input("x")))
            return ab.Engine().compile(graph, optimize=False)

        assert "anabranch.engine.ops" not in sys.modules
        assert compiled("linalg_svdvals")(np.eye(2)).tolist() == [1, 1]
        assert "scipy" not in sys.modules
        sys.modules["scipy"] = None
        for overload in ("digamma", "linalg_lu", "linalg_ldl_factor"):
            try:
                compiled(overload)
            except ab.GraphError as error:
                print(error)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    assert len(errors) == 3
    assert "digamma" in errors[0]
    assert all("pip install 'anabranch[scipy]'" in error for error in errors)
