"""Runs an operator under `vmap`: once on the whole batch where it can, and otherwise in a loop."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from freenorm._calls.samples import is_per_sample

Arguments = dict[str, Any]


class Merger(ABC):
    """Makes one call of a batch in which only the arguments with these `names` vary."""

    names: Collection[str]

    def takes(self, arguments: Arguments) -> bool:
        """Whether the arguments that do not vary allow one call."""
        return True

    @abstractmethod
    def run(self, operator: Callable[..., Any], arguments: Arguments) -> Any:
        """Each tensor among `names` has the batch as its first dimension, and so do the results."""


class Rows(Merger):
    """For an operator that treats each row by itself, so that a batch is only more rows.

    `tensors` name its `[..., width]` arguments, and `statistics` its vectors of a value for each
    row. Every result is of one of those two kinds: none is a sum over the rows.

    A row's place in the call decides its vector of a `sampled` argument, and its mask under one of
    the `seeds`. A batch with either is therefore not merged.
    """

    def __init__(
        self,
        tensors: Sequence[str],
        statistics: Sequence[str],
        sampled: Sequence[str],
        seeds: Sequence[str],
    ) -> None:
        self.names = (*tensors, *statistics)
        self._first, self._statistics = tensors[0], statistics
        self._sampled, self._seeds = sampled, seeds

    def takes(self, arguments: Arguments) -> bool:
        has_samples = any(is_per_sample(arguments[name]) for name in self._sampled)
        return not has_samples and all(arguments[name] is None for name in self._seeds)

    def run(self, operator: Callable[..., Any], arguments: Arguments) -> Any:
        rows = arguments[self._first].shape[:-1]
        flat = {name: arguments[name].flatten() for name in self._statistics}

        def by_sample(result: Tensor) -> Tensor:
            return result.view(rows[0], prod(rows[1:])) if result.dim() == 1 else result

        return _map_tensors(by_sample, operator(*(arguments | flat).values()))


def vmap_rule(
    operator: Callable[..., Any],
    names: Sequence[str],
    merger: Merger | None,
    info: Any,
    dims: Sequence[Any],
    *values: Any,
) -> tuple[Any, Any]:
    """`names` are those of the operator's arguments."""
    given = list(zip(names, values, dims, strict=True))
    batched = {name for name, _, dim in given if any(it is not None for it in tree_leaves(dim))}
    by_name = dict(zip(names, values, strict=True))
    if merger is not None and batched.issubset(merger.names) and merger.takes(by_name):
        arguments = {
            name: _batch_first(value, dim, info.batch_size) if name in merger.names else value
            for name, value, dim in given
        }
        results = merger.run(operator, arguments)
    else:  # PyTorch's own loop takes neither lists nor optional results.
        samples = [
            operator(*(_sample(value, dim, index) for _, value, dim in given))
            for index in range(info.batch_size)
        ]
        results = tree_map(lambda *each: None if each[0] is None else torch.stack(each), *samples)
    return results, _map_tensors(lambda _: 0, results)


def _map_tensors(function: Callable[[Tensor], Any], results: Any) -> Any:
    return tree_map(lambda result: None if result is None else function(result), results)


def _batch_first(value: Any, dim: Any, size: int) -> Any:
    """A tensor that all samples share is expanded."""
    if isinstance(value, list):
        return [_batch_first(*each, size) for each in zip(value, dim, strict=True)]
    if value is None or dim == 0:
        return value
    return value.expand(size, *value.shape) if dim is None else value.movedim(dim, 0)


def _sample(value: Any, dim: Any, index: int) -> Any:
    if isinstance(dim, list):
        return [_sample(*each, index) for each in zip(value, dim, strict=True)]
    return value if dim is None else value.select(dim, index)
