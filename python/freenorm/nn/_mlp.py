"""A plain or gated MLP with a norm before it, after it, or both."""

from typing import Any

import torch
from torch import Tensor, nn

from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._functional.mlp_norm import mlp_norm
from freenorm._functional.norm_mlp import norm_mlp
from freenorm._functional.sandwich_mlp import sandwich_mlp
from freenorm.nn import _children, _norms
from freenorm.nn._children import Device, Fused, require_width, size
from freenorm.nn._norms import Norm
from freenorm.nn._parts import Parts


def _widths(
    up: nn.Linear, down: nn.Linear, gate: nn.Linear | None, source: str = "norm"
) -> tuple[int, int, int]:
    """The input, hidden and output features of an MLP. `source` names what sets the first."""
    width, hidden = _children.linear("up", up).in_features, up.out_features
    require_width("down.in_features", _children.linear("down", down).in_features, "up", hidden)
    if gate is not None:
        require_width("gate.in_features", _children.linear("gate", gate).in_features, source, width)
        require_width("gate.out_features", gate.out_features, "up", hidden)
    return width, hidden, down.out_features


class _MLP(Fused):
    """Has the children `gate`, which is None in a plain MLP, `up` and `down`."""

    def __init__(self, activation: ActivationName | None) -> None:
        super().__init__()
        checks.activation(activation)
        self.activation = activation

    def _add_layers(
        self, parts: Parts, width: int, hidden: int, outputs: int, *, gated: bool
    ) -> None:
        hidden = size("hidden_features", hidden)
        self.gate = parts.linear(width, hidden) if checks.flag("gated", gated) else None
        self.up = parts.linear(width, hidden)
        self.down = parts.linear(hidden, outputs)

    def _run(self, function: Any, x: Tensor, options: dict[str, Any]) -> Any:
        (up, up_bias), (down, down_bias) = self._linear("up"), self._linear("down")
        if self._child("gate") is not None:
            options["gate_weight"], options["gate_bias"] = self._linear("gate")
        options["activation"] = self.activation
        return function(x, up, down, up_bias, down_bias, **options)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}"


class NormMLP(_MLP):
    """`down(activation(up(n))) + x`, or `down(activation(gate(n)) * up(n)) + x`, for `n = norm(x)`.

    The children have those names, and `gate` is None unless `gated`. `out_features` is
    `in_features` by default, and may differ only without `add_input`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        norm: NormKind,
        activation: ActivationName | None,
        gated: bool = False,
        add_input: bool = True,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        self.add_input = checks.flag("add_input", add_input)
        width = size("in_features", in_features)
        outputs = width if out_features is None else size("out_features", out_features)
        if add_input:
            require_width("out_features", outputs, "the input, as add_input is True", width)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self.norm = parts.norm(norm, width)
        self._add_layers(parts, width, hidden_features, outputs, gated=gated)

    @classmethod
    def from_modules(
        cls,
        norm: Norm,
        up: nn.Linear,
        down: nn.Linear,
        *,
        activation: ActivationName | None,
        gate: nn.Linear | None = None,
        add_input: bool = True,
    ) -> "NormMLP":
        """Holds these modules. The gate goes by name, as its shape cannot tell it from `up`."""
        found = _children.linear("up", up).in_features
        require_width("up.in_features", found, "norm", _norms.width_of("norm", norm))
        options: Any = {"activation": activation, "gated": gate is not None, "add_input": add_input}
        fused = cls(*_widths(up, down, gate), norm="rms", device="meta", **options)
        fused._adopt(norm=norm, gate=gate, up=up, down=down)
        return fused

    def forward(self, x: Tensor) -> Any:
        """See `freenorm.norm_mlp`."""
        options = _norms.arguments_of(self._child("norm"), x) | {"add_input": self.add_input}
        return self._run(norm_mlp, x, options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, add_input={self.add_input}"


class MLPNorm(_MLP):
    """`norm(mlp(x) + residual)`, with the children and the widths of `NormMLP`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        norm: NormKind,
        activation: ActivationName | None,
        gated: bool = False,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        width = size("in_features", in_features)
        outputs = width if out_features is None else size("out_features", out_features)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self._add_layers(parts, width, hidden_features, outputs, gated=gated)
        self.norm = parts.norm(norm, outputs)

    @classmethod
    def from_modules(
        cls,
        up: nn.Linear,
        down: nn.Linear,
        norm: Norm,
        *,
        activation: ActivationName | None,
        gate: nn.Linear | None = None,
    ) -> "MLPNorm":
        """Holds these modules."""
        widths, gated = _widths(up, down, gate, "up"), gate is not None
        require_width("down.out_features", widths[2], "norm", _norms.width_of("norm", norm))
        fused = cls(*widths, norm="rms", activation=activation, gated=gated, device="meta")
        fused._adopt(gate=gate, up=up, down=down, norm=norm)
        return fused

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, return_sum: bool = False
    ) -> Any:
        """See `freenorm.mlp_norm`."""
        options = _norms.arguments_of(self._child("norm"), x)
        return self._run(mlp_norm, x, options | {"residual": residual, "return_sum": return_sum})


class SandwichMLP(_MLP):
    """`post_norm(mlp(norm(x))) + x`, with the children of `NormMLP` and `post_norm`."""

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        bias: bool = True,
        *,
        norm: NormKind,
        activation: ActivationName | None,
        gated: bool = False,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation)
        width = size("in_features", in_features)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self.norm = parts.norm(norm, width)
        self._add_layers(parts, width, hidden_features, width, gated=gated)
        self.post_norm = parts.norm(norm, width)

    @classmethod
    def from_modules(
        cls,
        norm: Norm,
        up: nn.Linear,
        down: nn.Linear,
        post_norm: Norm,
        *,
        activation: ActivationName | None,
        gate: nn.Linear | None = None,
    ) -> "SandwichMLP":
        """Holds these modules. The norms must agree in their kind, eps and `zero_centered`."""
        (width, hidden, outputs), gated = _widths(up, down, gate), gate is not None
        require_width("up.in_features", width, "norm", _norms.width_of("norm", norm))
        require_width("down.out_features", outputs, "norm", width)
        require_width("post_norm's width", _norms.width_of("post_norm", post_norm), "norm", width)
        fused = cls(width, hidden, norm="rms", activation=activation, gated=gated, device="meta")
        fused._adopt(norm=norm, gate=gate, up=up, down=down, post_norm=post_norm)
        fused._norm_options(up.weight)
        return fused

    def _norm_options(self, x: Tensor) -> dict[str, Any]:
        options = _norms.arguments_of(self._child("norm"), x)
        post = _norms.arguments_of(self._child("post_norm"), x, "post_norm")
        for name in ("norm", "eps", "zero_centered"):
            if post[name] != options[name]:
                found, expected = f"{name} {post[name]!r}", f"{options[name]!r}, like norm"
                raise ValueError(f"post_norm has {found}; expected {expected}")
        return options | {f"post_{name}": post[name] for name in ("norm_weight", "norm_bias")}

    def forward(self, x: Tensor) -> Any:
        """See `freenorm.sandwich_mlp`."""
        return self._run(sandwich_mlp, x, self._norm_options(x))
