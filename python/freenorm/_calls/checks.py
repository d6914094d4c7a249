"""Checks of public arguments. Each error names the argument, what it was and what was expected."""

from collections.abc import Sequence
from math import prod
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor

from freenorm._calls import activations, autocast, samples
from freenorm._calls.arithmetic import promoted

NormKind = Literal["rms", "layer"]
OPTIONAL_NORMS = ("rms", "layer", None)
Shape = tuple[int, ...]

HALF_DTYPES = (torch.bfloat16, torch.float16)
FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
MAX_FLOAT32 = torch.finfo(torch.float32).max


def subtracts_mean(norm: object) -> bool:
    if norm not in ("rms", "layer"):
        raise ValueError(f"norm is {norm!r}; expected 'rms' or 'layer'")
    return norm == "layer"


def choice(name: str, value: object, choices: Sequence[str | None]) -> int:
    if not (value is None or isinstance(value, str)) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def activation(name: object) -> int:
    return choice("activation", name, activations.NAMES)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral | torch.SymInt) and not isinstance(value, bool)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, torch.SymFloat, Real)):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def finite(name: str, value: object) -> float:
    number = _number(name, value)
    if not -MAX_FLOAT32 <= number <= MAX_FLOAT32:
        raise ValueError(f"{name} is {value}; expected a finite number")
    return number


def eps(value: object, name: str = "eps") -> float:
    number = value if type(value) is float else _number(name, value)
    if not 0 <= number <= MAX_FLOAT32:
        raise ValueError(f"{name} is {value}; expected a finite number that is not negative")
    return number


def dropout_rate(value: object) -> float:
    number = value if type(value) is float else _number("dropout", value)
    if not 0 <= number <= 1:
        raise ValueError(f"dropout is {value}; expected a probability, from 0 to 1")
    return number


def require_absent(name: str, value: object, reason: str) -> None:
    if value is not None:
        raise ValueError(f"{name} is given; expected None, as {reason}")


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return value


class Operands:
    """Checks a call's tensors against its input `x`, and settles the `dtype` of its products."""

    # The checks of the stages set these, so that a call with neither need not look for them.
    has_dropout = has_samples = False
    casts = autocast.NO_CASTS

    def __init__(self, x: Tensor, name: str = "x") -> None:
        self._name, self._device = name, x.device if isinstance(x, Tensor) else None
        self._check(name, x, FLOAT_DTYPES)
        if not (shape := x.shape):
            raise ValueError(f"{name} has shape []; expected at least one dimension")
        self.x, self._shape, self.width = x, shape, shape[-1]
        # As in PyTorch, autocast leaves fp64 alone.
        region = None if x.dtype == torch.float64 else autocast.enabled_for(x)
        self.is_autocast = region is not None
        if region is not None:
            self.dtype = torch.get_autocast_dtype(region)
            self._matmul_dtypes: Sequence[torch.dtype] = (*HALF_DTYPES, torch.float32)
        else:
            self.dtype = x.dtype
            self._matmul_dtypes = (x.dtype,)
        self._addend_dtypes = (*self._matmul_dtypes, torch.float32)

    def cast(self, tensor: Tensor) -> Tensor:
        """An operand of a matmul, in the dtype that it is multiplied in."""
        dtype = self.dtype
        return tensor if tensor.dtype == dtype else autocast.cast(tensor, dtype)[0]

    def cast_weight(self, weight: Tensor) -> Tensor:
        if weight.dtype == self.dtype:
            return weight
        result, is_reused = autocast.cast(weight, self.dtype)
        # The gradients of a weight's later uses are added up in 16 bits, as in PyTorch.
        if weight.dtype == torch.float32 and weight.requires_grad and not is_reused:
            results, originals = self.casts
            self.casts = autocast.Casts([*results, result], [*originals, weight])
        return result

    def sum_dtype(self, stream: Tensor | None) -> torch.dtype:
        """That of a result to which `stream` is added. Autocast promotes it, as in PyTorch."""
        return promoted(self.dtype, stream) if self.is_autocast else self.dtype

    def factor(self, name: str, tensor: Tensor, shape: Shape | None = None) -> None:
        """An operand of a matmul."""
        self._check(name, tensor, self._matmul_dtypes, shape)

    def weight(self, name: str, tensor: Tensor, in_features: int, source: str = "") -> None:
        self._check(name, tensor, self._matmul_dtypes)
        if len(shape := tensor.shape) != 2 or shape[1] != in_features:
            expected = f"[out, {in_features}] to match {source or self._name}"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")

    def addend(self, name: str, tensor: Tensor, shape: Shape) -> None:
        """A bias, a norm's parameter or a residual. These may always be fp32."""
        self._check(name, tensor, self._addend_dtypes, shape)

    def per_sample(
        self,
        name: str,
        tensor: Tensor,
        width: int,
        why_shared: str = "",
        *,
        may_be_narrow: bool = False,
    ) -> Tensor:
        """A vector, or one for each sample unless `why_shared` says why not.

        If it `may_be_narrow`, a sample may have one value instead. A tensor whose only sample
        serves all rows is returned as a vector.
        """
        self._check(name, tensor, self._addend_dtypes)
        if (shape := tensor.shape) == (width,):
            return tensor
        if why_shared:
            reason = f", as {why_shared}" if len(shape) > 1 else ""
            raise ValueError(f"{name} has shape {list(shape)}; expected [{width}]{reason}")
        has_width = len(shape) > 0 and (shape[-1] == width or (may_be_narrow and shape[-1] == 1))
        if not (has_width and samples.fits(shape, self._shape)):
            expected = samples.expected_shapes(self._shape, width)
            expected += ", where the last size may be 1" * may_be_narrow
            raise ValueError(f"{name} has shape {list(shape)}; expected {expected}")
        if samples.depth_of(shape) == 0:
            return tensor.flatten()
        self.has_samples = True
        return tensor

    def rows(self, name: str, tensor: Tensor, width: int) -> None:
        """An addend with a row for each row of the input."""
        shape = self._shape if width == self.width else (*self._shape[:-1], width)
        self._check(name, tensor, self._addend_dtypes, shape)

    def matrix(self, name: str, tensor: Tensor, rows: int) -> None:
        """The right operand of a matmul, as it is multiplied."""
        self.factor(name, tensor)
        if tensor.dim() != 2 or tensor.shape[0] != rows:
            expected = f"[{rows}, in] to match {self._name}"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")

    def statistic(self, name: str, tensor: Tensor, rows: torch.Size) -> None:
        """One value for each row, in fp32 or with fp64 in that."""
        self._check(name, tensor, (torch.promote_types(self.dtype, torch.float32),))
        shape = tuple(tensor.shape)
        if shape != tuple(rows) and shape != (*rows, 1) and shape != (prod(rows),):
            raise ValueError(f"{name} has shape {list(shape)}; expected {list(rows)}")

    def table(self, name: str, tensor: Tensor) -> None:
        """An addend of any shape."""
        self._check(name, tensor, self._addend_dtypes)

    def indices(self, name: str, tensor: Tensor) -> None:
        self._check(name, tensor, (torch.int32, torch.int64))

    def offsets(self, name: str, tensor: Tensor) -> None:
        """Where packed sequences begin, and where the last one ends."""
        self.indices(name, tensor)
        if tensor.dim() != 1 or tensor.shape[0] == 0:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [B + 1]")

    def _check(
        self, name: str, tensor: object, dtypes: Sequence[torch.dtype], shape: Shape | None = None
    ) -> None:
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
        if tensor.is_nested or tensor.layout is not torch.strided:
            raise TypeError(f"{name} is nested or sparse; expected a dense tensor")
        if tensor.dtype not in dtypes:
            expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
            raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
        if tensor.device != self._device:
            raise ValueError(
                f"{name} is on {tensor.device}; expected {self._device}, like {self._name}"
            )
        if shape is not None and tensor.shape != shape:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")
