"""One operation at one shape, and the ways of running it that are compared."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

import freenorm
from freenorm._checks import NormKind
from freenorm._cli.timing import Inputs

EPS = 1e-5
NORMS: tuple[NormKind, ...] = ("rms", "layer")

# Inputs are named as freenorm's arguments are, but for these.
UPSTREAM = ("upstream", "upstream_sum")  # The gradients of a training step's results.
PRODUCT = "product"  # Stands in for the GEMM's result, so that the norm can be timed alone.

Activation = Literal["gelu", "relu"] | None
Results = tuple[Tensor, ...]
Way = Callable[[Inputs], Results]


def compiled(way: Way) -> Way:
    # The workers that fill the cache contend for the GPU, so what they tune must not be kept. Nor
    # does each need a pool of its own. Options are part of the cache's key, so all use the same.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    return torch.compile(way, dynamic=False, fullgraph=True, options=options)


def operands(inputs: Inputs) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in inputs.items() if name not in (*UPSTREAM, PRODUCT)}


def fresh_leaves(inputs: Inputs) -> dict[str, Tensor]:
    """Autograd ties a leaf to the stream of its first use, which a capture might not include."""
    return {name: tensor.detach().requires_grad_() for name, tensor in operands(inputs).items()}


@dataclass(frozen=True)
class Workload(ABC):
    """From [m, k] to [m, n]. `as_in_a_transformer` adds a gain, and any residual stream."""

    operation: ClassVar[str]
    extras: ClassVar[str] = "residual"  # The flag for `as_in_a_transformer`.
    has_gemm: ClassVar[bool] = True  # If not, k is n.
    is_backward: ClassVar[bool] = False

    norm: NormKind
    m: int
    k: int
    n: int
    as_in_a_transformer: bool = False
    dtype: torch.dtype = torch.bfloat16
    trains: bool = False
    activation: Activation = None

    def __str__(self) -> str:
        options = (self.norm, self.extras if self.as_in_a_transformer else None, self.activation)
        shape = (self.m, self.k, self.n) if self.has_gemm else (self.m, self.n)
        return f"{'+'.join(filter(None, options))}/{'x'.join(map(str, shape))}"

    @property
    def least_bytes(self) -> int:
        """Each kernel that fusion leaves reads its inputs once, and writes its outputs once."""
        return self.dtype.itemsize * self._least_elements()

    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]:
        inputs = self._make_inputs(device)
        if self.trains:
            names = UPSTREAM if self._has_stream else UPSTREAM[:1]
            inputs |= {name: self._normal(device, self.m, self.n) for name in names}
        return inputs

    @abstractmethod
    def pytorch(self, inputs: Inputs) -> Results: ...

    def ours(self, inputs: Inputs) -> Results:
        results = self._function(**self._arguments(inputs))
        return results if isinstance(results, tuple) else (results,)

    def plan(self, inputs: Inputs) -> freenorm.Plan:
        return freenorm.explain(self._function, **self._arguments(inputs))

    def eager_ways(self) -> dict[str, Way]:
        """By the benchmark's column."""
        return {"eager": self._step(self.pytorch), "freenorm": self._step(self.ours)}

    def compiled_ways(self) -> dict[str, Way]:
        return {"compiled": self._step(compiled(self.pytorch))}

    def _step(self, forward: Way) -> Way:
        """If the workload `trains`, adds the backward pass, and gives each operand's gradient."""

        def step(inputs: Inputs) -> Results:
            leaves = fresh_leaves(inputs)
            results = forward(leaves)
            upstream = [inputs[name] for name in UPSTREAM[: len(results)]]
            # The GEMMs alone make no use of the norm's operands.
            return torch.autograd.grad(results, list(leaves.values()), upstream, allow_unused=True)

        return step if self.trains else forward

    @abstractmethod
    def _least_elements(self) -> int: ...

    @abstractmethod
    def _make_inputs(self, device: str) -> dict[str, Tensor]: ...

    @property
    def _has_stream(self) -> bool:
        return self.as_in_a_transformer and self.extras == "residual"

    @property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(freenorm, self.operation)
        return function

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        arguments: dict[str, Any] = {**operands(inputs), "norm": self.norm, "eps": EPS}
        if self._has_stream:
            arguments["return_sum"] = True
        if self.activation:
            arguments["activation"] = self.activation
        return arguments

    def _normal(self, device: str, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=self.dtype).normal_(mean, std)

    def _gain(self, device: str, width: int) -> Tensor:
        return self._normal(device, width, mean=1, std=0.1)

    def _weight(self, device: str, outputs: int, inputs: int) -> Tensor:
        return self._normal(device, outputs, inputs, std=inputs**-0.5)

    def _affine(self, device: str) -> dict[str, Tensor]:
        """The parameters that PyTorch's module for this norm has."""
        affine = {"norm_weight": self._gain(device, self.n)}
        if self.norm == "layer":
            affine["norm_bias"] = self._normal(device, self.n, std=0.1)
        return affine

    def _normalize(self, rows: Tensor, inputs: Inputs) -> Results:
        """The norm's output, then any sum."""
        total = rows + inputs["residual"] if self._has_stream else rows
        width, gain = total.shape[-1:], inputs.get("norm_weight")
        if self.norm == "rms":
            output = F.rms_norm(total, width, gain, EPS)
        else:
            output = F.layer_norm(total, width, gain, inputs.get("norm_bias"), EPS)
        return (output, total) if self._has_stream else (output,)
