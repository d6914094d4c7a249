"""Tunes and launches the Triton baseline for long attention. Needs Triton."""

import math
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import triton.testing
from torch import Tensor
from triton.runtime.errors import OutOfResources
from triton.tools.tensor_descriptor import TensorDescriptor

from freenorm._bench.baselines import triton_long_kernels as kernels

Launch = Callable[[], None]


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    stages: int


# Large tiles leave room for one block on an SM. Those of 4 warps leave room for two, which hide
# each other's prologues and activations.
FORWARD = [
    Tiling(128, 128, 8, 3),
    Tiling(128, 64, 8, 4),
    Tiling(128, 64, 4, 2),
    Tiling(64, 64, 4, 3),
]
GRAD_Q = [Tiling(128, 64, 8, 3), Tiling(128, 128, 8, 2), Tiling(64, 64, 4, 2)]
GRAD_KV = [Tiling(64, 128, 8, 3), Tiling(32, 128, 8, 4), Tiling(64, 64, 4, 2), Tiling(32, 64, 4, 4)]
RESIDENT = Tiling(128, 256, 8, 1)
GRAD_QKV = [Tiling(64, 128, 8, 2), Tiling(64, 128, 8, 3)]  # 256 keys' sums would not fit at once.

_choices: dict[Hashable, int] = {}


def _milliseconds(launch: Launch) -> float:
    try:
        return float(triton.testing.do_bench(launch, warmup=10, rep=40, return_mode="median"))
    except OutOfResources:
        return math.inf


def _fastest(key: Hashable, launches: Sequence[Launch]) -> int:
    """Unlike Triton's autotuner, chooses among kernels as well as among their tilings."""
    if key not in _choices:
        times = [_milliseconds(launch) for launch in launches]
        _choices[key] = times.index(min(times))
    return _choices[key]


def _tiles(tensor: Tensor | None, rows: int) -> Any:
    """A kernel's argument: a TMA descriptor if the tensor is dense."""
    if tensor is None or tensor.dim() == 3:
        return tensor
    return TensorDescriptor.from_tensor(tensor.flatten(2), [1, rows, tensor.shape[-1]])


@dataclass(frozen=True)
class Call:
    """All tensors are contiguous. The first call of a shape tunes, and so cannot be captured."""

    q: Tensor
    k: Tensor
    v: Tensor
    offsets: Tensor | None
    max_length: int
    activation: str
    causal: bool

    def forward(self) -> Tensor:
        out = torch.empty_like(self.q)
        launches = [partial(self._over_keys, each, None, out) for each in FORWARD]
        if self._can_be_resident:
            launches.append(partial(self._launch, kernels.resident_forward, RESIDENT, 1, [out]))
        self._run_fastest("forward", launches)
        return out

    def backward(self, grad: Tensor) -> list[Tensor]:
        grad_q, *grads_kv = (torch.empty_like(each) for each in (self.q, self.k, self.v))

        def in_two_kernels() -> None:
            of_q = [partial(self._over_keys, each, grad, grad_q) for each in GRAD_Q]
            of_kv = [partial(self._over_queries, each, grad, None, grads_kv) for each in GRAD_KV]
            self._run_fastest("grad_q", of_q)
            self._run_fastest("grad_kv", of_kv)

        tilings = GRAD_QKV if self._can_be_resident else []
        in_one = [partial(self._over_queries, each, grad, grad_q, grads_kv) for each in tilings]
        self._run_fastest("backward", [in_two_kernels, *in_one])
        return [grad_q, *grads_kv]

    @property
    def _can_be_resident(self) -> bool:
        """Whether one block can take all the keys of a sequence and head."""
        return self.offsets is not None and self.k.shape[1] <= RESIDENT.keys

    def _run_fastest(self, job: str, launches: Sequence[Launch]) -> None:
        key = job, self.q.shape, self.k.shape, self.activation, self.causal
        launches[_fastest(key, launches)]()

    def _over_keys(self, tiling: Tiling, grad: Tensor | None, result: Tensor) -> None:
        blocks = math.ceil(self.max_length / tiling.rows)
        options = {"keys": self.k.shape[1], "CAUSAL": self.causal}
        self._launch(kernels.over_keys, tiling, blocks, (grad, result), (), **options)

    def _over_queries(
        self, tiling: Tiling, grad: Tensor, grad_q: Tensor | None, grads_kv: Sequence[Tensor]
    ) -> None:
        tiles = math.ceil(self.k.shape[1] / tiling.keys)
        blocks = tiles if grad_q is None else 1
        options = {"CAUSAL": self.causal, "TILES": tiles // blocks}
        self._launch(kernels.over_queries, tiling, blocks, (grad, grad_q), grads_kv, **options)

    def _launch(
        self,
        kernel: Any,
        tiling: Tiling,
        blocks: int,  # For each sequence and head.
        like_q: Sequence[Tensor | None],
        like_k: Sequence[Tensor] = (),
        **options: int,
    ) -> None:
        batch, _, heads, head_dim = self.k.shape
        kernel[(blocks, heads, batch)](
            _tiles(self.q, tiling.rows),
            *(_tiles(each, tiling.keys) for each in (self.k, self.v)),
            *(_tiles(each, tiling.rows) for each in like_q),
            *(_tiles(each, tiling.keys) for each in like_k),
            self.offsets,
            self.max_length,
            H=heads,
            D=head_dim,
            ACTIVATION=self.activation,
            ROWS=tiling.rows,
            KEYS=tiling.keys,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
            **options,
        )
