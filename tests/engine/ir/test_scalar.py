import cmath
import enum
import math
from math import inf, nan

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from anabranch import Scalar
from anabranch.engine.ir.sizes import Expression, Symbol

FITS = [
    (255, "uint8", 255),
    (-1, "uint8", 255),
    (-255, "uint8", 1),
    (254.9, "uint8", 254),
    (-1, "uint16", 65535),
    (-1, "uint32", 2**32 - 1),
    (-1, "uint64", 2**64 - 1),
    (-128, "int8", -128),
    (-2.7, "int32", -2),
    (-(2.0**63), "int64", -(2**63)),
    (2.0**63, "uint64", 2**63),
    (2**64 - 1, "uint64", 2**64 - 1),
    (2**64 - 1, "float64", 2.0**64),
    (65504, "float16", 65504),
    (inf, "float16", inf),
    (nan, "float16", nan),
    (1e-10, "float16", 0),
    (2049, "float16", 2048),
    (1.000488281250001, "float16", 1),
    (257, "bfloat16", 256),
    (-inf, "bfloat16", -inf),
    (inf, "float32", inf),
    (16777217, "float32", 16777216),
    (2**60 + 2**36 + 1, "float32", 2**60 + 2**37),
    (448.0, "float8_e4m3fn", 448),
    (nan, "float8_e4m3fn", nan),
    (57344.0, "float8_e5m2", 57344),
    (inf, "float8_e5m2", inf),
    (240.0, "float8_e4m3fnuz", 240),
    (1 + 0j, "float32", 1),
    (1 + 0j, "int32", 1),
    (1 + 2j, "complex64", 1 + 2j),
    (3, "complex128", 3),
    (1j, "bool", True),
    (nan, "bool", True),
    (0.5, "bool", True),
    (2, "bool", True),
    (-0.0, "bool", False),
    (True, "float16", 1),
    (True, "bfloat16", 1),
    (True, "float8_e4m3fn", 1),
    (True, "int8", 1),
]
OVERFLOWS = [
    (256, "uint8"),
    (-256, "uint8"),
    (-1.0, "uint8"),
    (-0.5, "uint8"),
    (255.5, "uint8"),
    (-1 + 0j, "uint8"),
    (128, "int8"),
    (-129, "int8"),
    (2**31, "int32"),
    (nan, "int32"),
    (inf, "int64"),
    (2**63, "int64"),
    (2.0**63, "int64"),
    (2.0**64, "uint64"),
    (1e19, "int64"),
    (65505, "float16"),
    (2**64 - 1, "float16"),
    (3.39e38, "bfloat16"),
    (1e39, "float32"),
    (-1e39, "float32"),
    (449.0, "float8_e4m3fn"),
    (inf, "float8_e4m3fn"),
    (57345.0, "float8_e5m2"),
    (241.0, "float8_e4m3fnuz"),
    (1 + 2j, "float32"),
    (1 + 2j, "int64"),
    (complex(1, nan), "float64"),
    (1 + 1e39j, "complex64"),
]


@pytest.mark.parametrize(("value", "dtype", "expected"), FITS)
def test_a_value_that_fits_is_converted(value, dtype, expected):
    result = Scalar(value).to(dtype)
    assert isinstance(result, np.generic)
    assert result.dtype == np.dtype(dtype)
    assert math.isnan(result) if expected != expected else result.item() == expected


@pytest.mark.parametrize(("value", "dtype"), OVERFLOWS)
def test_a_value_that_does_not_fit_is_refused(value, dtype):
    with pytest.raises(OverflowError, match=f"to {dtype} without overflow"):
        Scalar(value).to(dtype)


@given(st.integers(-(2**63), 2**64 - 1), st.sampled_from("bhilBHIL"))
def test_an_int_converts_exactly_or_wraps_within_the_maximum(value, code):
    limits = np.iinfo(code)
    if (limits.min or -limits.max) <= value <= limits.max:
        assert (int(Scalar(value).to(code)) - value) % 2**limits.bits == 0
    else:
        with pytest.raises(OverflowError):
            Scalar(value).to(code)


@pytest.mark.parametrize(
    ("value", "kind", "dtype"),
    [
        (True, bool, "bool"),
        (np.True_, bool, "bool"),
        (-3, int, "int64"),
        (np.uint8(3), int, "int64"),
        (enum.IntEnum("Level", "LOW").LOW, int, "int64"),
        (2**63, int, "uint64"),
        (0.5, float, "float64"),
        (np.array(0.5, np.float32), float, "float64"),
        (ml_dtypes.bfloat16(0.5), float, "float64"),
        (np.complex64(1j), complex, "complex128"),
        (Scalar(1j), complex, "complex128"),
    ],
)
def test_kind_predicates_and_natural_dtype(value, kind, dtype):
    scalar = Scalar(value)
    assert (scalar.kind, type(scalar.value), scalar.dtype) == (kind, kind, np.dtype(dtype))
    assert scalar == value
    flags = [scalar.is_boolean, scalar.is_integral, scalar.is_floating_point, scalar.is_complex]
    assert flags == [kind is each for each in (bool, int, float, complex)]
    assert not scalar.is_symbolic


def test_the_default_is_the_int_zero():
    assert repr(Scalar()) == "Scalar(0)"


@pytest.mark.parametrize("value", ["1", None, [1], np.ones(1), np.str_("1")])
def test_only_numbers_are_accepted(value):
    with pytest.raises(TypeError, match="expected a"):
        Scalar(value)


@pytest.mark.parametrize("value", [2**64, -(2**63) - 1, 10**5000], ids=["high", "low", "huge"])
def test_an_int_beyond_64_bits_is_refused(value):
    with pytest.raises(OverflowError, match="fits no int64 or uint64"):
        Scalar(value)


def test_only_numeric_dtypes_are_targets():
    with pytest.raises(TypeError, match="expected a numeric dtype"):
        Scalar(1).to("U3")


def test_negation_keeps_the_kind_and_never_wraps():
    assert [repr(-Scalar(v)) for v in (2, 0.0, 1 + 1j)] == [
        "Scalar(-2)",
        "Scalar(-0.0)",
        "Scalar((-1-1j))",
    ]
    assert -Scalar(-(2**63)) == 2**63
    assert -Scalar(2**63) == -(2**63)
    with pytest.raises(OverflowError):
        -Scalar(2**64 - 1)
    with pytest.raises(TypeError, match="boolean"):
        -Scalar(True)


def test_conjugate_changes_only_a_complex():
    assert Scalar(1 + 2j).conj() == 1 - 2j
    assert [Scalar(v).conj().value for v in (True, 2, 2.5)] == [True, 2, 2.5]
    assert Scalar(True).conj().is_boolean


def test_log():
    assert repr(Scalar(1).log()) == "Scalar(0.0)"
    assert Scalar(0).log() == -inf
    assert math.isnan(Scalar(-1.0).log().value)
    assert Scalar(-1 + 0j).log().value == pytest.approx(cmath.pi * 1j)
    assert Scalar(2**63).log().value == pytest.approx(63 * math.log(2))
    with pytest.raises(TypeError, match="boolean"):
        Scalar(True).log()


def test_equality():
    assert Scalar(1) == Scalar(1.0) == Scalar(1 + 0j) == 1
    assert len({Scalar(1), Scalar(1.0), Scalar(True)}) == 2
    assert Scalar(True) == np.True_
    for one, other in [(True, 1), (nan, nan), (-1, np.uint8(255)), (2**53 + 1, 2.0**53), (1, "1")]:
        assert Scalar(one) != other


def test_pythons_conversions_are_checked_too():
    assert (int(Scalar(2.7)), int(Scalar(2**64 - 1)), float(Scalar(2))) == (2, 2**64 - 1, 2.0)
    assert (complex(Scalar(2)), bool(Scalar(0.0))) == (2 + 0j, False)
    with pytest.raises(OverflowError):
        float(Scalar(1j))


def test_a_symbolic_scalar_has_a_kind_and_gets_a_value_later():
    n = Symbol("n", 1, 300)
    size = Scalar(Expression("add", (n, 1)))
    assert size.is_symbolic and size.is_integral and size.dtype == np.int64
    assert size == Scalar(Expression("add", (n, 1))) != Scalar(n)
    assert (-size).bind({"n": 4}) == -5
    assert repr(Scalar(Scalar(n, kind=float)).bind({"n": 4})) == "Scalar(4.0)"
    assert Scalar(n, kind=bool).bind({"n": 4}).value is True
    with pytest.raises(OverflowError):
        size.bind({"n": 255}).to("uint8")
    with pytest.raises(ValueError, match="is symbolic"):
        size.to("int64")
    with pytest.raises(ValueError, match="has no value"):
        size.bind({})
    with pytest.raises(ValueError, match="outside the bounds"):
        size.bind({"n": 0})
