"""Tensors with a vector for each sample, such as `[B, 1, N]` beside an input of `[B, T, N]`.

Such a tensor has the input's first sizes, and then ones. So each of its vectors serves a run of
adjacent rows, which is what the kernels call a sample.
"""

from collections.abc import Sequence
from typing import Annotated

from torch import Tensor

PerSample = Annotated[Tensor, "a vector for all rows or, with more dimensions, for each sample"]


def is_per_sample(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.dim() > 1


def depth_of(shape: Sequence[int]) -> int:
    """How many of the leading dimensions tell the samples apart."""
    depth = len(shape) - 1
    while depth > 0 and shape[depth - 1] == 1:
        depth -= 1
    return depth


def fits(shape: Sequence[int], input_shape: Sequence[int]) -> bool:
    """Whether the leading sizes of `shape` divide the input's rows into samples."""
    depth = depth_of(shape)
    return len(shape) == len(input_shape) and shape[:depth] == input_shape[:depth]


def expected_shapes(input_shape: Sequence[int], width: object) -> str:
    """For an error's message."""
    if len(input_shape) == 1:
        return f"[{width}]"
    example = ", ".join(map(str, [input_shape[0], *[1] * (len(input_shape) - 2), width]))
    return f"[{width}], or the input's first sizes and then ones, as in [{example}]"


def alike(*tensors: Tensor | None) -> list[Tensor | None]:
    """A kernel takes one number of samples, so this expands the tensors that have fewer."""
    finest: Sequence[int] = (1,)
    for tensor in tensors:
        if tensor is not None and depth_of(tensor.shape) > depth_of(finest):
            finest = tensor.shape
    return [
        it.expand(*finest[:-1], -1)
        if it is not None and 0 < depth_of(it.shape) < depth_of(finest)
        else it
        for it in tensors
    ]
