"""Checks the `weight` and `bias` of a function that takes one linear layer or several."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn


class Linear(NamedTuple):
    weight: Any
    bias: Any
    subscript: str  # Such as "[1]", to follow a name in an error.


def is_several(argument: object) -> bool:
    return isinstance(argument, Sequence | nn.ParameterList) and not isinstance(argument, str)


def pair_up(weight: Any, bias: Any) -> list[Linear]:
    if not is_several(weight):
        return [Linear(weight, bias, "")]
    if len(weight) == 0:
        raise ValueError("weight is an empty sequence; expected at least one")
    if bias is None:
        bias = [None] * len(weight)
    if not is_several(bias):
        raise TypeError(f"bias is a {type(bias).__name__}; expected a sequence, like weight")
    if len(bias) != len(weight):
        raise ValueError(f"bias has {len(bias)} entries; expected {len(weight)}, like weight")
    return [Linear(weight[i], bias[i], f"[{i}]") for i in range(len(weight))]
