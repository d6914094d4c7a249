"""The seeded random calls that the cost model is fitted to."""

import random
from collections.abc import Iterator
from enum import IntEnum
from itertools import cycle
from typing import NamedTuple

from freenorm._calls import activations

NO_NORM, RMS_NORM, LAYER_NORM = range(3)
MOST_DECODED_ROWS = 64
MOST_FUSED_WIDTH = 8192  # No kernel normalizes a wider row of its product.
MOST_FLOPS = 8e11
MOST_ELEMENTS = 4e8


class Operation(IntEnum):
    NORM_LINEAR = 0
    LINEAR_ACTIVATION_BACKWARD = 1
    LINEAR_NORM = 2
    LINEAR_NORM_BACKWARD = 3


class Call(NamedTuple):
    """A product of [m, k] by [k, n] for each linear, in bf16. timed_call.h has the same fields."""

    operation: Operation
    m: int
    k: int
    n: int
    linears: int = 1  # A gate has two.
    norm: int = NO_NORM
    has_gain: bool = False
    has_shift: bool = False
    has_bias: bool = False  # Going backward, the bias's gradient is wanted.
    activation: int = 0
    is_gated: bool = False
    saves: bool = False  # The call saves what its backward pass needs.
    residual_bytes: int = 0  # The size of an element of the residual, or of the sum's gradient.
    returns_sum: bool = False
    has_post_residual: bool = False
    is_transposed: bool = False  # The weight's rows in memory run along N.

    def normalizes_product(self) -> bool:
        return self.operation in (Operation.LINEAR_NORM, Operation.LINEAR_NORM_BACKWARD)

    def elements(self) -> int:
        """About how many elements the call reads and writes."""
        return self.m * self.k + self.linears * (self.m + self.k) * self.n


def _between(draw: random.Random, least: int, most: int) -> int:
    """A number whose logarithm is uniform."""
    return int(least * ((most + 1) / least) ** draw.random())


def _widths(draw: random.Random, most_n: int) -> tuple[int, int]:
    """Most are like those of real models. The rest are any multiples of 8."""
    least, multiple = (256, draw.choice([64, 256, 256])) if draw.random() < 0.8 else (64, 8)
    k, n = (_between(draw, least, most) // multiple * multiple for most in (16384, most_n))
    return k, n


def _shape(draw: random.Random, most_n: int) -> tuple[int, int, int]:
    regimes = {
        "fine-tuning": 32,
        "training": 20,
        "tall": 18,
        "narrow": 10,
        "short": 17,
        "few rows": 3,
    }
    regime = draw.choices(list(regimes), list(regimes.values()))[0]
    if regime == "narrow":
        k, n = draw.choices([64, 96, 128, 192, 256], [3, 1, 3, 1, 3], k=2)
        return _between(draw, 16_000, 1_000_000), k, n
    if regime == "tall":  # These run for long enough to reach the power limit.
        k, n = (_between(draw, 512, 3072) // 256 * 256 for _ in range(2))
        return _between(draw, 30_000, 300_000), k, n
    least, most = {
        "fine-tuning": (2000, 16_000),
        "training": (16_000, 300_000),
        "short": (MOST_DECODED_ROWS + 1, 2000),
        "few rows": (1, MOST_DECODED_ROWS),
    }[regime]
    return _between(draw, least, most), *_widths(draw, most_n)


def _with_norm(draw: random.Random, call: Call) -> Call:
    norm, has_gain = draw.choice([RMS_NORM, RMS_NORM, LAYER_NORM]), draw.random() < 0.7
    return call._replace(norm=norm, has_gain=has_gain, has_shift=has_gain and norm == LAYER_NORM)


def _with_activation(draw: random.Random, call: Call) -> Call:
    is_gated = draw.random() < 0.4
    names = ["silu"] * 3 if is_gated else ["gelu", "gelu", "silu", "relu"]
    activation = activations.NAMES.index(draw.choice([*names, "gelu", "gelu_tanh"]))
    return call._replace(linears=1 + is_gated, activation=activation, is_gated=is_gated)


def _norm_linear_of(draw: random.Random, shape: tuple[int, int, int]) -> Call:
    call = Call(Operation.NORM_LINEAR, *shape, has_bias=draw.random() < 0.5)
    kind = draw.choices(["plain", "several", "activated", "residual"], [6, 2, 9, 3])[0]
    if kind == "residual":
        return call._replace(residual_bytes=2)
    if kind == "several":
        call = call._replace(linears=3)
    if kind == "activated":
        call = _with_activation(draw, call)._replace(saves=draw.random() < 0.35)
    call = call._replace(is_transposed=draw.random() < 0.08)
    return _with_norm(draw, call) if draw.random() < 0.75 else call


def _norm_linear(draw: random.Random) -> Call:
    return _norm_linear_of(draw, _shape(draw, 16384))


def _decode(draw: random.Random) -> Call:
    shape = _between(draw, 1, MOST_DECODED_ROWS), *_widths(draw, 16384)
    return _norm_linear_of(draw, shape)._replace(saves=False)


def _linear_activation_backward(draw: random.Random) -> Call:
    call = Call(Operation.LINEAR_ACTIVATION_BACKWARD, *_shape(draw, 16384), is_transposed=True)
    return _with_activation(draw, call)._replace(linears=1, has_bias=draw.random() < 0.5)


def _linear_norm(draw: random.Random) -> Call:
    residual_bytes = draw.choices([0, 2, 4], [4, 5, 1])[0]
    return _with_norm(draw, Call(Operation.LINEAR_NORM, *_shape(draw, MOST_FUSED_WIDTH)))._replace(
        has_bias=draw.random() < 0.5,
        saves=draw.random() < 0.3,
        residual_bytes=residual_bytes,
        returns_sum=residual_bytes > 0 and draw.random() < 0.7,
        has_post_residual=residual_bytes == 0 and draw.random() < 0.2,
        is_transposed=draw.random() < 0.08,
    )


def _linear_norm_backward(draw: random.Random) -> Call:
    call = Call(Operation.LINEAR_NORM_BACKWARD, *_shape(draw, MOST_FUSED_WIDTH), is_transposed=True)
    return _with_norm(draw, call)._replace(
        linears=draw.choices([1, 2, 3], [7, 2, 1])[0],
        has_shift=False,
        residual_bytes=draw.choices([0, 2, 4], [5, 4, 1])[0],
    )


def calls(seed: int) -> Iterator[Call]:
    """An endless sequence. The kinds of call take turns, so that any prefix is balanced."""
    draw = random.Random(seed)
    kinds = [_norm_linear, _linear_norm, _decode, _norm_linear, _linear_norm_backward] * 2
    for kind in cycle([*kinds, _linear_activation_backward]):
        call = kind(draw)
        while (
            2 * call.m * call.k * call.n * call.linears > MOST_FLOPS
            or call.elements() > MOST_ELEMENTS
        ):
            call = kind(draw)
        yield call
