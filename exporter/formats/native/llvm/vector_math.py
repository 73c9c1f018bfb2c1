"""Elementwise functions on vectors, from additions and multiplications, since the code links to no library.

Every operation here rounds as IEEE 754 says, so each processor gives the same bits. NaN stays NaN.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from genexport.exporter.formats.native.llvm.code import FLOAT, INT, Code, Value, suffix, vector

MANTISSA_BITS = 23
EXPONENT_BIAS = 127
ROUNDER = 1.5 * 2**MANTISSA_BITS  # adding it leaves a float's nearest whole number in the lowest bits
LN2_HIGH = 355 / 512  # so short that its product with an exponent is exact
LN2_LOW = math.log(2) - LN2_HIGH
# The polynomial of degree 5 through (exp(x) - 1) / x at the Chebyshev points of ±0.35. It is right to 1.2e-8.
EXPM1_OVER_X = (1.0000000114, 0.5000000014, 0.1666649877, 0.0416664569, 0.0083698615, 0.0013934532)
# Abramowitz and Stegun, formula 7.1.26: erfc(x) = t * polynomial(t) * exp(-x²) with t = 1 / (1 + p x), to 1.5e-7.
ERFC_P = 0.3275911
ERFC_POLYNOMIAL = (0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429)


@dataclass(frozen=True)
class Vector:
    """Some lanes of one type, with Python's operators. A number stands for itself in every lane."""

    code: Code
    value: Value

    @property
    def is_float(self) -> bool:
        return bool(self.value.type.element == FLOAT)

    def like(self, other: "Vector | float") -> Value:
        return other.value if isinstance(other, Vector) else self.value.type([other] * self.value.type.count)

    def filled(self, number: float) -> "Vector":
        return Vector(self.code, self.like(number))

    def instruction(self, name: str, other: "Vector | float") -> "Vector":
        return Vector(self.code, getattr(self.code, name)(self.value, self.like(other)))

    def intrinsic(self, name: str, *others: "Vector | float") -> "Vector":
        kind = self.value.type
        result = self.code.intrinsic(f"llvm.{name}.{suffix(kind)}", kind, self.value, *map(self.like, others))
        return Vector(self.code, result)

    def converted(self, instruction: str, element: Value) -> "Vector":
        return Vector(self.code, getattr(self.code, instruction)(self.value, vector(element, self.value.type.count)))

    def compared(self, relation: str, other: "Vector | float") -> "Vector":
        compare = self.code.fcmp_ordered if self.is_float else self.code.icmp_signed
        return Vector(self.code, compare(relation, self.value, self.like(other)))

    def times_plus(self, factor: "Vector | float", addend: "Vector | float") -> "Vector":
        """With one rounding."""
        return self.intrinsic("fma", factor, addend)

    def __add__(self, other: "Vector | float") -> "Vector":
        return self.instruction("fadd" if self.is_float else "add", other)

    def __sub__(self, other: "Vector | float") -> "Vector":
        return self.instruction("fsub" if self.is_float else "sub", other)

    def __mul__(self, other: "Vector | float") -> "Vector":
        return self.instruction("fmul" if self.is_float else "mul", other)

    def __truediv__(self, other: "Vector | float") -> "Vector":
        return self.instruction("fdiv", other)

    def __neg__(self) -> "Vector":
        return Vector(self.code, self.code.fneg(self.value))

    def __abs__(self) -> "Vector":
        return self.intrinsic("fabs")

    def __lt__(self, other: "Vector | float") -> "Vector":
        return self.compared("<", other)

    def __gt__(self, other: "Vector | float") -> "Vector":
        return self.compared(">", other)

    def __ge__(self, other: "Vector | float") -> "Vector":
        return self.compared(">=", other)


def where(condition: Vector, chosen: Vector | float, other: Vector) -> Vector:
    return Vector(other.code, other.code.select(condition.value, other.like(chosen), other.value))


def at_least(x: Vector, bound: Vector | float) -> Vector:
    return where(x < bound, bound, x)


def at_most(x: Vector, bound: Vector | float) -> Vector:
    return where(x > bound, bound, x)


def minimum(a: Vector, b: Vector) -> Vector:
    return a.intrinsic("minimum" if a.is_float else "smin", b)


def maximum(a: Vector, b: Vector) -> Vector:
    return a.intrinsic("maximum" if a.is_float else "smax", b)


def sign(x: Vector) -> Vector:
    return where(x > 0.0, 1.0, where(x < 0.0, -1.0, x.filled(0.0)))


def _polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    """The constant term first. Terms are paired, as in Estrin's scheme, so that few operations wait for each other."""
    terms = [x.filled(float(coefficient)) for coefficient in coefficients]
    while len(terms) > 1:
        unpaired = terms[-1:] if len(terms) % 2 else []
        terms = [high.times_plus(x, low) for low, high in zip(terms[::2], terms[1::2], strict=False)] + unpaired
        x = x * x
    return terms[0]


def _exponential_parts(x: Vector) -> tuple[Vector, Vector]:
    """exp(x) = power * (1 + rest), where `power` is a power of two. At x = -88 that is 0, and at 89 infinite."""
    shifted = x.times_plus(1 / math.log(2), ROUNDER + EXPONENT_BIAS)
    exponent = shifted - (ROUNDER + EXPONENT_BIAS)
    small = exponent.times_plus(-LN2_LOW, exponent.times_plus(-LN2_HIGH, x))  # within ±0.35
    power = shifted.converted("bitcast", INT).instruction("shl", MANTISSA_BITS).converted("bitcast", FLOAT)
    return power, small * _polynomial(small, EXPM1_OVER_X)


def exp(x: Vector) -> Vector:
    power, rest = _exponential_parts(at_most(at_least(x, -88.0), 89.0))
    return power * (rest + 1.0)


def sigmoid(x: Vector) -> Vector:
    return x.filled(1.0) / (exp(-x) + 1.0)


def tanh(x: Vector) -> Vector:
    """From exp(2x) - 1, which is formed without cancellation so that small values keep their precision."""
    power, rest = _exponential_parts(at_most(at_least(x + x, -20.0), 20.0))
    less_one = power.times_plus(rest, power - 1.0)
    return less_one / (less_one + 2.0)


def gelu(x: Vector) -> Vector:
    """x times the normal distribution's mass below x."""
    size = abs(x)
    t = x.filled(1.0) / size.times_plus(ERFC_P / math.sqrt(2), 1.0)
    power, rest = _exponential_parts(at_least(x * x * -0.5, -88.0))
    tail = t * _polynomial(t, [c / 2 for c in ERFC_POLYNOMIAL]) * power.times_plus(rest, power)
    return (-size).times_plus(tail, at_least(x, 0.0))


def log(x: Vector) -> Vector:
    """Splits x into 2 ** exponent * m, with m near 1, and sums the series of 2 atanh((m - 1) / (m + 1))."""
    is_subnormal = x < 2.0**-126
    bits = where(is_subnormal, x * 2.0**MANTISSA_BITS, x).converted("bitcast", INT)
    least_m = x.filled(math.sqrt(0.5)).converted("bitcast", INT)
    whole = (bits - least_m).instruction("ashr", MANTISSA_BITS)
    m = (bits - whole.instruction("shl", MANTISSA_BITS)).converted("bitcast", FLOAT)
    exponent = where(is_subnormal, whole - MANTISSA_BITS, whole).converted("sitofp", FLOAT)

    s = (m - 1.0) / (m + 1.0)
    log_m = s * _polynomial(s * s, [2 / n for n in (1, 3, 5, 7, 9)])
    result = exponent.times_plus(LN2_HIGH, exponent.times_plus(LN2_LOW, log_m))
    not_positive = where(x.compared("==", 0.0), -math.inf, x.filled(math.nan))
    return where(x > 0.0, where(x < math.inf, result, x), not_positive)


FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{f.__name__: f for f in (where, at_least, at_most, minimum, maximum, sign, exp, sigmoid, tanh, gelu, log)},
    "add": Vector.__add__,
    "sub": Vector.__sub__,
    "mul": Vector.__mul__,
    "div": Vector.__truediv__,
    "neg": Vector.__neg__,
    "abs": Vector.__abs__,
    "lt": Vector.__lt__,
    "ge": Vector.__ge__,
    "round": lambda x: x.intrinsic("roundeven"),
    "sqrt": lambda x: x.intrinsic("sqrt"),
}
