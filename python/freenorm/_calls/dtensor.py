"""Takes a call on DTensors apart into one rank's call, and puts the results together."""

from collections.abc import Mapping
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from freenorm._calls import samples
from freenorm._calls.heads import QKNorm
from freenorm._calls.rope import RoPE, along_tokens
from freenorm._calls.stages import AddNorm, PerRow, is_several

# The arguments with a row for each of the input's.
_ROWS = ("x", "q", *(name for name, it in AddNorm.__annotations__.items() if it == PerRow | None))
_KEYS = ("k", "v")
# These may have a vector for each sample. Any other tensor serves all rows.
_SAMPLED = ("branch_scale", "norm_weight", "norm_bias")
_SAMPLED_IN_A_NORM = ("branch_scale", "weight", "bias")


def _divisible_dimensions(call: Mapping[str, Any]) -> list[int]:
    """Those of the input along which no part of the result depends on another's input."""
    if "q" not in call:
        return list(range(call["x"].dim() - 1))
    q, k, v = call["q"], call.get("k"), call.get("v")
    if q.dim() != 4 or not isinstance(k, Tensor) or not isinstance(v, Tensor):
        return []  # Packed offsets count rows of the whole tensor.
    if call.get("mask") is not None:
        return []  # Every rank has the whole mask.
    has_own_keys = k.dim() == 4 and k.shape[0] == q.shape[0] and v.shape == k.shape
    has_mask = call.get("causal", False) or call.get("window") is not None
    return [0] * has_own_keys + [1] * (not has_mask)


class Split:
    """Keeps the input's sharding over tokens, and replicates it along every other mesh axis."""

    def __init__(self, function_name: str, call: Mapping[str, Any]) -> None:
        is_norm = function_name in ("rms_norm", "layer_norm")
        self._sampled = _SAMPLED_IN_A_NORM if is_norm else _SAMPLED
        self._name = "q" if "q" in call else "x"
        self._input = call[self._name]
        divisible = _divisible_dimensions(call)
        # For each axis of the mesh, the dimension that it divides. A strided shard is gathered.
        self._dimensions = [
            each.dim if type(each) is Shard and each.dim in divisible else None
            for each in self._input.placements
        ]
        self._local_input = self._part(self._name, self._input)

    def _has_samples(self, name: str, tensor: Tensor) -> bool:
        return name in self._sampled and samples.is_per_sample(tensor)

    def _is_divided(self, name: str, tensor: Tensor, dimension: int) -> bool:
        if self._has_samples(name, tensor):
            return bool(tensor.shape[dimension] == self._input.shape[dimension])
        return name in _ROWS or (name in _KEYS and dimension == 0)

    def _placements(self, name: str, tensor: Tensor) -> tuple[list[Placement], list[Placement]]:
        """Those of an argument, and of its gradient: a sum over the ranks that share it."""
        values: list[Placement] = []
        gradients: list[Placement] = []
        for dimension in self._dimensions:
            if dimension is not None and self._is_divided(name, tensor, dimension):
                values.append(Shard(dimension))
                gradients.append(Shard(dimension))
            else:
                values.append(Replicate())
                gradients.append(Replicate() if dimension is None else Partial())
        return values, gradients

    def _check(self, name: str, tensor: Tensor) -> None:
        """On whole shapes, so that either every rank raises or none does."""
        like, mesh = self._input, self._input.device_mesh
        if not isinstance(tensor, DTensor):
            raise TypeError(f"{name} is a plain tensor; expected a DTensor, like {self._name}")
        if tensor.device_mesh != mesh:
            raise ValueError(
                f"{name} is on {tensor.device_mesh}; expected {mesh}, like {self._name}"
            )
        if name in _ROWS and tensor.shape[:-1] != like.shape[:-1]:
            raise ValueError(
                f"{name} has shape {list(tensor.shape)};"
                f" expected the leading sizes {list(like.shape[:-1])}, like {self._name}"
            )
        if self._has_samples(name, tensor) and not samples.fits(tensor.shape, like.shape):
            expected = samples.expected_shapes(like.shape, "width")
            raise ValueError(f"{name} has shape {list(tensor.shape)}; expected {expected}")

    def _part(self, name: str, tensor: Any) -> Any:
        values, gradients = self._placements(name, tensor)
        return tensor.redistribute(placements=values).to_local(grad_placements=gradients)

    def _own_tokens(self, name: str, whole: Any, *, is_table: bool) -> Any:
        """This rank's entries of a tensor that has one for each token, or that repeats."""
        if not isinstance(whole, Tensor) or whole.dim() < is_table:
            return whole  # The call's own checks name it.
        like, mesh = self._input, self._input.device_mesh
        repeating = along_tokens(name, whole, like.shape[:-1], is_table=is_table)
        first = like.dim() - 1 - (repeating.dim() - is_table)
        placements = [
            Replicate() if dimension is None or dimension < first else Shard(dimension - first)
            for dimension in self._dimensions
        ]
        replicated = DTensor.from_local(repeating, mesh, [Replicate()] * mesh.ndim, run_check=False)
        return replicated.redistribute(placements=placements).to_local()

    def _local_rope(self, rope: RoPE) -> RoPE:
        """Its tensors may be plain, as a model's buffers often are. They are then whole."""
        whole: list[Any] = [it.full_tensor() if isinstance(it, DTensor) else it for it in rope[:3]]
        cos, sin, positions = whole
        if positions is not None:
            positions = self._own_tokens("rope.positions", positions, is_table=False)
        else:
            cos = self._own_tokens("rope.cos", cos, is_table=True)
            sin = self._own_tokens("rope.sin", sin, is_table=True)
        return rope._replace(cos=cos, sin=sin, positions=positions)

    def local(self, name: str, value: Any) -> Any:
        """This rank's part of an argument."""
        if isinstance(value, QKNorm):
            fields = value._asdict().items()
            return QKNorm._make(self.local(f"{name}.{field}", each) for field, each in fields)
        if isinstance(value, RoPE):
            return self._local_rope(value)
        if name in ("weight", "bias", "weight2", "bias2") and is_several(value):
            return [self.local(f"{name}[{index}]", each) for index, each in enumerate(value)]
        if not isinstance(value, Tensor):
            return value
        if name.startswith(("cu_seqlens", "mask")) and not isinstance(value, DTensor):
            return value
        if name in _ROWS and value is self._input:
            return self._local_input  # A chain tells by identity that a residual is its input.
        self._check(name, value)
        return self._part(name, value)

    def seed(self, drawn: Tensor) -> Tensor:
        """Replicas take the seed of the first of them, and each shard adds its own number."""
        mesh, shard = self._input.device_mesh, 0
        placements: list[Placement] = []
        for axis, dimension in enumerate(self._dimensions):
            placements.append(Shard(0) if dimension is None else Replicate())
            if dimension is not None:
                shard = shard * mesh.size(axis) + mesh.get_local_rank(axis)
        of_replicas = DTensor.from_local(drawn, mesh, placements, run_check=False).full_tensor()
        return of_replicas[:1] + shard

    def joined(self, results: Any) -> Any:
        if isinstance(results, tuple):
            return tuple(self.joined(each) for each in results)
        # Shards may be uneven, so the whole shape cannot be told from one of them.
        shape = [
            self._input.shape[dimension] if dimension in self._dimensions else size
            for dimension, size in enumerate(results.shape)
        ]
        return DTensor.from_local(
            results,
            self._input.device_mesh,
            self._placements(self._name, self._input)[0],
            run_check=False,
            shape=torch.Size(shape),
            stride=tuple(prod(shape[first + 1 :]) for first in range(len(shape))),
        )
