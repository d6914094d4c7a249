"""Checks of public arguments. Each error names the argument, what it was and what was expected."""

from collections.abc import Sequence
from math import prod
from numbers import Integral, Real
from typing import Literal

import torch
from torch import Tensor
from torch.amp.autocast_mode import is_autocast_available

from freenorm._calls import activations as _activations
from freenorm._calls import autocast as _autocast
from freenorm._calls.linears import Linear
from freenorm._calls.stages import MLP
from freenorm._ops.library import HALF_DTYPES

NormKind = Literal["rms", "layer"]

FLOAT_DTYPES = (*HALF_DTYPES, torch.float32, torch.float64)
MAX_FLOAT32 = torch.finfo(torch.float32).max
_NUMBERS = (float, torch.SymFloat, Real)  # The last covers the first, but is slow to check.


def subtracts_mean(norm: object) -> bool:
    if norm not in ("rms", "layer"):
        raise ValueError(f"norm is {norm!r}; expected 'rms' or 'layer'")
    return norm == "layer"


def choice(name: str, value: object, choices: Sequence[str | None]) -> int:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}")
    return choices.index(value)


def activation(name: object) -> int:
    return choice("activation", name, _activations.NAMES)


def is_integer(value: object) -> bool:
    return isinstance(value, Integral | torch.SymInt) and not isinstance(value, bool)


def _number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, _NUMBERS):
        raise TypeError(f"{name} is {value!r}; expected a number")
    return float(value)


def finite(name: str, value: object) -> float:
    number = _number(name, value)
    if not -MAX_FLOAT32 <= number <= MAX_FLOAT32:
        raise ValueError(f"{name} is {value}; expected a finite number")
    return number


def eps(value: object) -> float:
    number = _number("eps", value)
    if not 0 <= number <= MAX_FLOAT32:
        raise ValueError(f"eps is {value}; expected a finite number that is not negative")
    return number


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}; expected True or False")
    return value


def _dense(name: str, tensor: object, dtypes: Sequence[torch.dtype]) -> Tensor:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} is a {type(tensor).__name__}; expected a tensor")
    if tensor.is_nested or tensor.layout != torch.strided:
        raise TypeError(f"{name} is nested or sparse; expected a dense tensor")
    if tensor.dtype not in dtypes:
        expected = " or ".join(str(dtype) for dtype in dict.fromkeys(dtypes))
        raise TypeError(f"{name} has dtype {tensor.dtype}; expected {expected}")
    return tensor


def _require_shape(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    if tensor.shape != shape:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {list(shape)}")


class Operands:
    """Checks a call's tensors against its input `x`, and settles the dtype of the result."""

    def __init__(self, x: Tensor, name: str = "x") -> None:
        _dense(name, x, FLOAT_DTYPES)
        if x.dim() == 0:
            raise ValueError(f"{name} has shape []; expected at least one dimension")
        self._name = name
        self._device = x.device
        kind = "cuda" if x.is_cuda else self._device.type  # The latter is slow to ask for.
        # As in PyTorch, autocast leaves fp64 alone.
        self._is_autocast = (
            x.dtype != torch.float64 and has_autocast(kind) and torch.is_autocast_enabled(kind)
        )
        if self._is_autocast:
            self.result_dtype = torch.get_autocast_dtype(kind)
            self._matmul_dtypes: Sequence[torch.dtype] = (*HALF_DTYPES, torch.float32)
        else:
            self.result_dtype = x.dtype
            self._matmul_dtypes = (x.dtype,)
        self._addend_dtypes = (*self._matmul_dtypes, torch.float32)

    def cast(self, tensor: Tensor) -> Tensor:
        """An operand of a matmul, in the dtype that it is multiplied in."""
        dtype = self.result_dtype
        return tensor if tensor.dtype == dtype else _autocast.cast(tensor, dtype)

    def sum_dtype(self, stream: Tensor | None) -> torch.dtype:
        """That of a result to which `stream` is added. Autocast promotes it, as in PyTorch."""
        if stream is None or not self._is_autocast:
            return self.result_dtype
        return torch.promote_types(self.result_dtype, stream.dtype)

    def factor(self, name: str, tensor: Tensor) -> None:
        """An operand of a matmul, of any shape."""
        self._on_device(name, tensor, self._matmul_dtypes)

    def weight(self, name: str, tensor: Tensor, in_features: int, source: str = "") -> None:
        self.factor(name, tensor)
        if tensor.dim() != 2 or tensor.shape[1] != in_features:
            expected = f"[out, {in_features}] to match {source or self._name}"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")

    def linear(self, linear: Linear, in_features: int) -> None:
        self.weight(f"weight{linear.subscript}", linear.weight, in_features)
        self.optional(f"bias{linear.subscript}", linear.bias, linear.weight.shape[:1])

    def mlp(self, mlp: MLP, in_features: int) -> MLP:
        """Returns it with its weights cast."""
        up, gate, down, up_bias, gate_bias, down_bias = mlp
        self.weight("up_weight", up, in_features)
        hidden = up.shape[:1]
        self.weight("down_weight", down, hidden[0], "up_weight")
        self.optional("up_bias", up_bias, hidden)
        self.optional("down_bias", down_bias, down.shape[:1])
        if gate is not None:
            self.factor("gate_weight", gate)
            _require_shape("gate_weight", gate, up.shape)
            self.optional("gate_bias", gate_bias, hidden)
            gate = self.cast(gate)
        elif gate_bias is not None:
            raise ValueError("gate_bias is given; expected None, as gate_weight is None")
        return MLP(self.cast(up), gate, self.cast(down), up_bias, gate_bias, down_bias)

    def optional(self, name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
        """A bias, a norm's parameter or a residual. These may always be fp32."""
        if tensor is not None:
            self.required(name, tensor, shape)

    def required(self, name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
        self._on_device(name, tensor, self._addend_dtypes)
        _require_shape(name, tensor, shape)

    def matrix(self, name: str, tensor: Tensor, rows: int) -> None:
        """The right operand of a matmul, as it is multiplied."""
        self.factor(name, tensor)
        if tensor.dim() != 2 or tensor.shape[0] != rows:
            expected = f"[{rows}, in] to match {self._name}"
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")

    def statistic(self, name: str, tensor: Tensor, rows: torch.Size) -> None:
        """One value for each row, in fp32 or with fp64 in that."""
        self._on_device(name, tensor, (torch.promote_types(self.result_dtype, torch.float32),))
        shape = tuple(tensor.shape)
        if shape != tuple(rows) and shape != (*rows, 1) and shape != (prod(rows),):
            raise ValueError(f"{name} has shape {list(shape)}; expected {list(rows)}")

    def offsets(self, name: str, tensor: Tensor) -> None:
        """Where packed sequences begin, and where the last one ends."""
        self._on_device(name, tensor, (torch.int32, torch.int64))
        if tensor.dim() != 1 or tensor.shape[0] == 0:
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected [B + 1]")

    def _on_device(self, name: str, tensor: Tensor, dtypes: Sequence[torch.dtype]) -> None:
        if _dense(name, tensor, dtypes).device != self._device:
            raise ValueError(
                f"{name} is on {tensor.device}; expected {self._device}, like {self._name}"
            )


def has_autocast(device_type: str) -> bool:
    return device_type in ("cuda", "cpu") or is_autocast_available(device_type)
