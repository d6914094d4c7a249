"""One operation at one shape, and the ways of running it that are compared."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import freenorm
from freenorm._bench.timing import Inputs
from freenorm._calls.checks import NormKind

EPS = 1e-5
NORMS: tuple[NormKind, ...] = ("rms", "layer")

# Inputs are named as freenorm's arguments are, but for UPSTREAM and PRODUCT.
UPSTREAM = ("upstream", "upstream_sum")  # The gradients of a training step's results.
PRODUCT = "product"  # Stands in for the GEMM's result, so that the norm can be timed alone.

Results = tuple[Tensor, ...]
Way = Callable[[Inputs], Results]


def compiled(way: Way) -> Way:
    # The workers that fill the cache contend for the GPU, so what they tune must not be kept. Nor
    # does each need a pool of its own. Options are part of the cache's key, so they never vary.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    return torch.compile(way, dynamic=False, fullgraph=True, options=options)


def operands(inputs: Inputs) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in inputs.items() if name not in (*UPSTREAM, PRODUCT)}


def fresh_leaves(inputs: Inputs) -> dict[str, Tensor]:
    """Autograd ties a leaf to the stream of its first use, which a capture might not include."""
    return {
        name: tensor.detach().requires_grad_(tensor.is_floating_point())
        for name, tensor in operands(inputs).items()
    }


@dataclass(frozen=True)
class Workload(ABC):
    operation: ClassVar[str]
    shape_form: ClassVar[str] = "MxKxN"  # What --shape means for the operation.
    extras: ClassVar[str | None] = None  # The flag that adds its optional operands.
    is_backward: ClassVar[bool] = False  # A backward pass has no training step of its own.

    norm: NormKind | None
    _: KW_ONLY
    dtype: torch.dtype = torch.bfloat16
    has_extras: bool = False
    trains: bool = False

    @classmethod
    @abstractmethod
    def of_shape(cls, shape: Sequence[int], has_extras: bool) -> list["Workload"]:
        """One for each norm that the operation can have."""

    @abstractmethod
    def least_elements(self) -> int:
        """Each kernel that fusion leaves reads its inputs once, and writes its outputs once."""

    @abstractmethod
    def make_inputs(self, device: str = "cuda") -> dict[str, Tensor]: ...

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
            wanted = [leaf for leaf in leaves.values() if leaf.requires_grad]
            # The products alone make no use of the norm's operands.
            return torch.autograd.grad(results, wanted, upstream, allow_unused=True)

        return step if self.trains else forward

    @property
    def _function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = getattr(freenorm, self.operation)
        return function

    @abstractmethod
    def _options(self) -> dict[str, Any]: ...

    def _arguments(self, inputs: Inputs) -> dict[str, Any]:
        return operands(inputs) | self._options()

    def _norm(self, rows: Tensor, inputs: Inputs, name: str = "norm") -> Tensor:
        gain, bias = inputs.get(f"{name}_weight"), inputs.get(f"{name}_bias")
        if self.norm == "rms":
            return F.rms_norm(rows, rows.shape[-1:], gain, EPS)
        return F.layer_norm(rows, rows.shape[-1:], gain, bias, EPS)

    def _normal(self, device: str, *shape: int, mean: float = 0.0, std: float = 1.0) -> Tensor:
        return torch.empty(shape, device=device, dtype=self.dtype).normal_(mean, std)

    def _gain(self, device: str, width: int) -> Tensor:
        return self._normal(device, width, mean=1, std=0.1)

    def _affine(self, device: str, width: int, name: str = "norm") -> dict[str, Tensor]:
        """The parameters that PyTorch's module for this norm has."""
        affine = {f"{name}_weight": self._gain(device, width)}
        if self.norm == "layer":
            affine[f"{name}_bias"] = self._normal(device, width, std=0.1)
        return affine
