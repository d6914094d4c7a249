"""Exact algebra on elementwise formulas of one tensor, which tells whether one is an activation.

A formula is held as two rational functions, one for x = p and one for x = -p, where p is positive.
Their variables are p and the few transcendental functions of p that the activations use. Equal
formulas then have equal coefficients, however they were written.

Algebra knows nothing of rounding or overflow, so a step that depends on either has no formula.
"""

import inspect
import math
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache
from typing import Any, NamedTuple

from sympy import QQ, field  # type: ignore[import-untyped]

from freenorm._calls.activations import ActivationName

Ratio = Any  # An element of SymPy's field below, which has no annotations.

# Each variable is positive. `_CLIPPED` is min(p, 3) / 6, and `_CUBIC_EXP` is exp(2 * _cubic(p)).
_FIELD, _P, _EXP, _CUBIC_EXP, _ERF, _CLIPPED = field("p, exp, cubic_exp, erf, clipped", QQ)
_EXPONENTIALS = (_EXP, _CUBIC_EXP)

_SAME_IN_FP32 = 2**-24
# GELU's irrational constants may be cut to five digits, which is finer than 16 bits can show.
_FIVE_DIGITS = 2e-5
# Beyond these, a step may be there to round or to saturate, as in `(x + 2**23) - 2**23`.
_LEAST_COEFFICIENT, _GREATEST_COEFFICIENT, _GREATEST_OFFSET = 2**-8, 2**7, 4
_GREATEST_DEGREE = 6


class Formula(NamedTuple):
    positive: Ratio
    negative: Ratio


IDENTITY = Formula(_P, -_P)


class _NoFormulaError(Exception):
    """The step leads away from every activation."""


def _require(condition: bool) -> None:
    if not condition:
        raise _NoFormulaError


def _constant(number: float) -> Ratio:
    """As it is written in decimal, so that `0.01 * x` and `x / 100` are equal."""
    _require(abs(number) < math.inf)
    fraction = Fraction(str(number))
    return _FIELD(QQ(fraction.numerator, fraction.denominator))


def _number(ratio: Ratio) -> float:
    _require(_is_constant(ratio))
    return float(ratio.numer.LC / ratio.denom.LC)


def _is_constant(ratio: Ratio) -> bool:
    return bool(ratio.numer.is_ground and ratio.denom.is_ground)


def _degree(polynomial: Any, variable: Ratio) -> int:
    return int(max(polynomial.degree(variable.numer), 0))


def _are_close(ratio: Ratio, known: Ratio, tolerance: float) -> bool:
    """Whether they have the same terms, with coefficients within a relative tolerance."""
    terms, expected = ratio.numer * known.denom, known.numer * ratio.denom
    return terms.keys() == expected.keys() and all(
        abs(float(terms[powers] / expected[powers]) - 1) <= tolerance for powers in terms
    )


def _keeps_sign(ratio: Ratio) -> bool:
    parts = (ratio.numer, ratio.denom)
    return all(len({each > 0 for each in part.coeffs()}) <= 1 for part in parts)


def _is_positive(ratio: Ratio) -> bool:
    _require(_keeps_sign(ratio))
    return bool(ratio.numer.LC * ratio.denom.LC > 0)


def _direction(ratio: Ratio, known: Ratio, tolerance: float) -> int:
    """1, -1 or 0 if it is that multiple of `known`. Raises otherwise."""
    for sign in (1, -1, 0):
        if _are_close(ratio, sign * known, tolerance):
            return sign
    raise _NoFormulaError


def _cubic(x: Ratio) -> Ratio:
    return _constant(math.sqrt(2 / math.pi)) * (x + _constant(0.044715) * x**3)


# Each operation has the parameters of PyTorch's. A call with any other has no formula.
def _add(input: Ratio, other: Ratio, *, alpha: Ratio = 1) -> Ratio:
    total = input + alpha * other
    # Adding an offset and taking it away again rounds x to the precision of the offset.
    _require(_at_zero(input) == 0 or _at_zero(total) != 0 or _degree(total.numer, _P) == 0)
    return total


def _at_zero(ratio: Ratio) -> Any:
    """The numerator's value where p is 0."""
    return ratio.numer(*(int(variable in _EXPONENTIALS) for variable in _FIELD.gens))


def _div(input: Ratio, other: Ratio, *, rounding_mode: str | None = None) -> Ratio:
    is_never_zero = _keeps_sign(other) and _at_zero(other) != 0 and not _may_overflow(1 / other)
    _require(rounding_mode is None and is_never_zero)
    return input / other


def _pow(input: Ratio, exponent: Ratio) -> Ratio:
    if not _is_constant(exponent):
        _require(_number(input) > 0)
        return _exp(_constant(math.log(_number(input))) * exponent)
    _require(_number(exponent) != 0 and abs(_number(exponent)) <= _GREATEST_DEGREE)
    count = int(_number(exponent))
    _require(exponent == count)
    return input**count if count > 0 else _div(_FIELD.one, input**-count)


def _exp(input: Ratio) -> Ratio:
    if _degree(input.numer, _P) == 3:
        sign, power = _direction(input, 2 * _cubic(_P), _FIVE_DIGITS), _CUBIC_EXP
    else:
        sign, power = _direction(input, _P, _SAME_IN_FP32), _EXP
    return power**sign


def _erf(input: Ratio) -> Ratio:
    return _direction(input, _P / _constant(math.sqrt(2)), _FIVE_DIGITS) * _ERF


def _sigmoid(input: Ratio) -> Ratio:
    return 1 / (1 + _exp(-input))


def _relu(input: Ratio, inplace: bool = False) -> Ratio:
    return input if _is_positive(input) else _FIELD.zero


def _leaky_relu(input: Ratio, negative_slope: Ratio = None, inplace: bool = False) -> Ratio:
    slope = _constant(0.01) if negative_slope is None else negative_slope
    return input if _is_positive(input) else slope * input


def _gelu(input: Ratio, approximate: str = "none") -> Ratio:
    if approximate == "tanh":
        return input * _sigmoid(2 * _cubic(input))
    return input * (1 + _erf(input / _constant(math.sqrt(2)))) / 2


def _silu(input: Ratio, inplace: bool = False) -> Ratio:
    return input * _sigmoid(input)


def _hardswish(input: Ratio, inplace: bool = False) -> Ratio:
    return input * (_constant(0.5) + _direction(input, _P, _SAME_IN_FP32) * _CLIPPED)


_OPERATIONS: dict[str, Callable[..., Ratio]] = {
    "add": _add,
    "sub": lambda input, other, *, alpha=1: _add(input, -other, alpha=alpha),
    "mul": lambda input, other: input * other,
    "div": _div,
    "neg": lambda input: -input,
    "pow": _pow,
    "square": lambda input: input * input,
    "exp": _exp,
    "erf": _erf,
    "tanh": lambda input: 2 * _sigmoid(2 * input) - 1,
    "sigmoid": _sigmoid,
    "relu": _relu,
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "silu": _silu,
    "hardswish": _hardswish,
}

_DEFINITIONS: dict[ActivationName, Callable[[Ratio], Ratio]] = {
    "relu": _relu,
    "relu2": lambda x: x * _relu(x),
    "leaky_relu": _leaky_relu,
    "gelu": _gelu,
    "gelu_tanh": lambda x: _gelu(x, "tanh"),
    "silu": _silu,
    "hardswish": _hardswish,
}


def _may_overflow(ratio: Ratio) -> bool:
    return any(_degree(ratio.numer, each) > _degree(ratio.denom, each) for each in _EXPONENTIALS)


def _require_no_nan(operation: str, operands: list[Ratio]) -> None:
    """An infinite exponential may be a divisor, or meet a constant that is not zero."""
    for index, operand in enumerate(operands):
        if _may_overflow(operand) and (operation, index) != ("div", 1):
            others = operands[:index] + operands[index + 1 :]
            _require(all(_is_constant(other) and other != 0 for other in others))


def _require_moderate(ratio: Ratio) -> None:
    unit = max(map(abs, ratio.denom.coeffs()))
    for powers, coefficient in (*ratio.numer.terms(), *ratio.denom.terms()):
        greatest = _GREATEST_COEFFICIENT if powers[0] else _GREATEST_OFFSET
        _require(sum(powers) <= _GREATEST_DEGREE and abs(coefficient) <= greatest * unit)
        _require(float(abs(coefficient) / unit) >= _LEAST_COEFFICIENT)


def _side(argument: Any, index: int) -> Any:
    if isinstance(argument, Formula):
        return argument[index]
    _require(isinstance(argument, int | float | str | None))
    return _constant(float(argument)) if isinstance(argument, int | float) else argument


@lru_cache(maxsize=1024, typed=True)  # Every layer of a model repeats the same steps.
def _apply(operation: str, /, *args: Any, **kwargs: Any) -> Formula | None:
    function = _OPERATIONS[operation]
    try:
        given = inspect.signature(function).bind(*args, **kwargs).arguments
    except TypeError:
        return None
    sides = []
    try:
        for index in range(len(IDENTITY)):
            call = {name: _side(argument, index) for name, argument in given.items()}
            _require_no_nan(operation, [call[name] for name in ("input", "other") if name in call])
            sides.append(function(**call))
            _require_moderate(sides[-1])
    except _NoFormulaError:
        return None
    return Formula(*sides)


def apply(operation: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Formula | None:
    """The formula of a call on formulas and constants, or None if it can lead to no activation."""
    return _apply(operation, *args, **kwargs) if operation in _OPERATIONS else None


@lru_cache(maxsize=1024)
def activation_name(formula: Formula) -> ActivationName | None:
    for name, define in _DEFINITIONS.items():
        pairs = zip(formula, map(define, IDENTITY), strict=True)
        if all(_are_close(side, known, _SAME_IN_FP32) for side, known in pairs):
            return name
    return None
