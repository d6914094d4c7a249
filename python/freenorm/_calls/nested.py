"""Takes the rows out of nested tensors, and nests the rows of a result like those of an input."""

from math import prod
from typing import Any

import torch
from torch import Tensor


def is_nested(tensor: object) -> bool:
    return isinstance(tensor, Tensor) and tensor.is_nested


def _shapes(nested: Tensor) -> list[list[Any]]:
    """One shape for a jagged tensor, and one for each sequence of a strided one."""
    if nested.layout == torch.jagged:
        return [list(nested.shape)]
    shapes: list[list[Any]] = nested._nested_tensor_size().tolist()
    return shapes


def _has_rows(x: Any, dimensions: int) -> bool:
    if x.dim() <= dimensions:
        return False
    if x.layout == torch.jagged:
        return bool(x._ragged_idx < x.dim() - dimensions)
    return len({tuple(shape[-dimensions:]) for shape in _shapes(x)}) == 1


def _rows(nested: Any, dimensions: int) -> Tensor:
    if nested.layout == torch.jagged:
        rows: Tensor = nested.values()
        return rows
    # A view of the buffer would save a copy, but its backward pass ignores the gradient's strides.
    return torch.cat([each[None].flatten(0, -dimensions - 1) for each in nested.unbind()])


def unpack_rows(
    x: Tensor, residual: Tensor | None, dimensions: int = 1
) -> tuple[Tensor, Tensor | None]:
    """Dense tensors with the same rows, each of which is the last `dimensions` of a nested `x`."""
    if not is_nested(x):
        return x, residual
    if not _has_rows(x, dimensions):
        raise ValueError("x is ragged in a dimension of the norm; expected rows of one shape")
    if residual is None:
        return _rows(x, dimensions), None
    if not is_nested(residual) or residual.layout != x.layout or _shapes(residual) != _shapes(x):
        raise ValueError(
            "residual is not nested like x; expected its layout and sizes, and if that layout is"
            " torch.jagged, its offsets tensor"
        )
    return _rows(x, dimensions), _rows(residual, dimensions)


def pack_like(x: Any, rows: Tensor) -> Tensor:
    """Sharing the offsets gives the result the ragged size of `x`, so the two can be added."""
    if not x.is_nested:
        return rows
    if x.layout == torch.jagged:
        return torch.nested.nested_tensor_from_jagged(
            rows,
            x.offsets(),
            x.lengths(),
            jagged_dim=x._ragged_idx,
            min_seqlen=x._maybe_min_seqlen,
            max_seqlen=x._maybe_max_seqlen,
        )
    shapes = _shapes(x)
    parts = rows.split_with_sizes([prod(shape[: 1 - rows.dim()]) for shape in shapes])
    return torch.nested.as_nested_tensor(
        [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
    )
