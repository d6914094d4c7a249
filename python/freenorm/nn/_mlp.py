"""A plain or gated MLP with a norm before it, after it, both or neither."""

from typing import Any

import torch
from torch import Tensor, nn
from typing_extensions import Unpack

from freenorm._calls import checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._calls.links import JOINED, Joined
from freenorm._functional.mlp import mlp
from freenorm._functional.mlp_norm import mlp_norm
from freenorm._functional.norm_mlp import norm_mlp
from freenorm._functional.sandwich_mlp import sandwich_mlp
from freenorm.nn import _children, _norms
from freenorm.nn._branch import Branched
from freenorm.nn._children import Device, require_width, size
from freenorm.nn._norms import GivenAffine, Norm
from freenorm.nn._parts import Parts


def _widths(
    up: nn.Linear,
    down: nn.Linear,
    gate: nn.Linear | None,
    joined: Joined | None,
    source: str = "norm",
) -> tuple[int, int, int]:
    """The input, hidden and output features of an MLP. `source` names what sets the first."""
    width, hidden = _children.linear("up", up).in_features, up.out_features
    found = _children.linear("down", down).in_features
    if joined is not None:
        checks.require_absent("gate", gate, f"joined is {joined!r}")
        require_width("up.out_features", hidden, "down, twice over, as joined is set", 2 * found)
        return width, found, down.out_features
    require_width("down.in_features", found, "up", hidden)
    if gate is not None:
        require_width("gate.in_features", _children.linear("gate", gate).in_features, source, width)
        require_width("gate.out_features", gate.out_features, "up", hidden)
    return width, hidden, down.out_features


def _outer_widths(in_features: int, out_features: int | None) -> tuple[int, int]:
    width = size("in_features", in_features)
    return width, width if out_features is None else size("out_features", out_features)


class _MLP(Branched):
    """Has the children `gate`, `up` and `down`. A plain or a `joined` MLP has None for `gate`."""

    def __init__(
        self, activation: ActivationName | None, joined: Joined | None, dropout: float
    ) -> None:
        super().__init__(dropout)
        checks.activation(activation)
        checks.choice("joined", joined, JOINED)
        self.activation, self.joined = activation, joined

    def _add_layers(
        self, parts: Parts, width: int, hidden: int, outputs: int, *, gated: bool
    ) -> None:
        hidden, is_joined = size("hidden_features", hidden), self.joined is not None
        has_gate = checks.flag("gated", gated) and not is_joined
        self.gate = parts.linear(width, hidden) if has_gate else None
        self.up = parts.linear(width, 2 * hidden if is_joined else hidden)
        self.down = parts.linear(hidden, outputs)

    def _run(self, function: Any, x: Tensor, options: dict[str, Any]) -> Any:
        (up, up_bias), (down, down_bias) = self._linear("up"), self._linear("down")
        if self._child("gate") is not None:
            options["gate_weight"], options["gate_bias"] = self._linear("gate")
        options["activation"], options["joined"] = self.activation, self.joined
        return function(x, up, down, up_bias, down_bias, **options)

    def extra_repr(self) -> str:
        joined = [f"joined={self.joined!r}"] if self.joined else []
        return self._describe(f"activation={self.activation!r}", *joined)


class MLP(_MLP):
    """`dropout(down(a)) * branch_scale + residual`, with the children and widths of `NormMLP`.

    Here, `a` is `activation(up(x))`, or `activation(gate(x)) * up(x)`.
    """

    def __init__(
        self,
        in_features: int,
        hidden_features: int,
        out_features: int | None = None,
        bias: bool = True,
        *,
        activation: ActivationName | None,
        gated: bool = False,
        joined: Joined | None = None,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, joined, dropout)
        width, outputs = _outer_widths(in_features, out_features)
        parts = Parts(bias, device=device, dtype=dtype)
        self._add_layers(parts, width, hidden_features, outputs, gated=gated)

    @classmethod
    def from_modules(
        cls,
        up: nn.Linear,
        down: nn.Linear,
        *,
        activation: ActivationName | None,
        gate: nn.Linear | None = None,
        joined: Joined | None = None,
        dropout: float = 0.0,
    ) -> "MLP":
        """Holds these modules."""
        options: Any = {"activation": activation, "joined": joined, "dropout": dropout}
        widths = _widths(up, down, gate, joined, "up")
        fused = cls(*widths, gated=gate is not None, device="meta", **options)
        fused._adopt(gate=gate, up=up, down=down)
        return fused

    def forward(
        self, x: Tensor, residual: Tensor | None = None, *, branch_scale: Tensor | None = None
    ) -> Any:
        """See `freenorm.mlp`."""
        return self._run(mlp, x, self._branch(branch_scale) | {"residual": residual})


class NormMLP(_MLP):
    """`down(activation(up(n))) + x`, or `down(activation(gate(n)) * up(n)) + x`, for `n = norm(x)`.

    The children have those names, and `gate` is None unless `gated`. `out_features` is
    `in_features` by default, and may differ only without `add_input`. With `joined`, `up` holds the
    gate too, and has twice `hidden_features` outputs.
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
        joined: Joined | None = None,
        add_input: bool = True,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, joined, dropout)
        self.add_input = checks.flag("add_input", add_input)
        width, outputs = _outer_widths(in_features, out_features)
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
        joined: Joined | None = None,
        add_input: bool = True,
        dropout: float = 0.0,
    ) -> "NormMLP":
        """Holds these modules. The gate goes by name, as its shape cannot tell it from `up`."""
        found = _children.linear("up", up).in_features
        require_width("up.in_features", found, "norm", _norms.width_of("norm", norm))
        options: Any = {"activation": activation, "gated": gate is not None, "add_input": add_input}
        options |= {"joined": joined, "dropout": dropout}
        fused = cls(*_widths(up, down, gate, joined), norm="rms", device="meta", **options)
        fused._adopt(norm=norm, gate=gate, up=up, down=down)
        return fused

    def forward(
        self, x: Tensor, *, branch_scale: Tensor | None = None, **affine: Unpack[GivenAffine]
    ) -> Any:
        """See `freenorm.norm_mlp`."""
        options = _norms.arguments_of(self._child("norm"), x, given=affine)
        options |= self._branch(branch_scale) | {"add_input": self.add_input}
        return self._run(norm_mlp, x, options)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, add_input={self.add_input}"


class MLPNorm(_MLP):
    """`norm(branch(mlp(x)) + residual)`, with the children of `NormMLP` and any `branch_norm`."""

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
        joined: Joined | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        dropout: float = 0.0,
        branch_norm: NormKind | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, joined, dropout)
        width, outputs = _outer_widths(in_features, out_features)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self._add_layers(parts, width, hidden_features, outputs, gated=gated)
        self._add_norms(parts, norm, outputs, branch_norm)

    @classmethod
    def from_modules(
        cls,
        up: nn.Linear,
        down: nn.Linear,
        norm: Norm,
        *,
        activation: ActivationName | None,
        gate: nn.Linear | None = None,
        joined: Joined | None = None,
        dropout: float = 0.0,
        branch_norm: Norm | None = None,
    ) -> "MLPNorm":
        """Holds these modules."""
        widths, gated = _widths(up, down, gate, joined, "up"), gate is not None
        require_width("down.out_features", widths[2], "norm", _norms.width_of("norm", norm))
        options: Any = {"activation": activation, "joined": joined, "dropout": dropout}
        fused = cls(*widths, norm="rms", gated=gated, device="meta", **options)
        fused._adopt(gate=gate, up=up, down=down, norm=norm)
        fused._adopt_branch_norm(branch_norm)
        return fused

    def forward(
        self,
        x: Tensor,
        residual: Tensor | None = None,
        *,
        return_sum: bool = False,
        return_fp32: bool = False,
        branch_scale: Tensor | None = None,
        **affine: Unpack[GivenAffine],
    ) -> Any:
        """See `freenorm.mlp_norm`."""
        options = self._tail(x, branch_scale, affine)
        options |= {"residual": residual, "return_sum": return_sum, "return_fp32": return_fp32}
        return self._run(mlp_norm, x, options)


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
        joined: Joined | None = None,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        zero_centered: bool = False,
        dropout: float = 0.0,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(activation, joined, dropout)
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
        joined: Joined | None = None,
        dropout: float = 0.0,
    ) -> "SandwichMLP":
        """Holds these modules. The norms must agree in their kind, eps and `zero_centered`."""
        (width, hidden, outputs), gated = _widths(up, down, gate, joined), gate is not None
        require_width("up.in_features", width, "norm", _norms.width_of("norm", norm))
        require_width("down.out_features", outputs, "norm", width)
        require_width("post_norm's width", _norms.width_of("post_norm", post_norm), "norm", width)
        options: Any = {"activation": activation, "joined": joined, "dropout": dropout}
        fused = cls(width, hidden, norm="rms", gated=gated, device="meta", **options)
        fused._adopt(norm=norm, gate=gate, up=up, down=down, post_norm=post_norm)
        fused._norm_options(up.weight, {})
        return fused

    def _norm_options(self, x: Tensor, affine: GivenAffine) -> dict[str, Any]:
        options = _norms.arguments_of(self._child("norm"), x, given=affine)
        post = _norms.arguments_of(self._child("post_norm"), x, "post_norm")
        if post["norm_weight"] is None:  # Its gain is one either way.
            post["zero_centered"] = options["zero_centered"]
        for name in ("norm", "eps", "zero_centered"):
            if post[name] != options[name]:
                found, expected = f"{name} {post[name]!r}", f"{options[name]!r}, like norm"
                raise ValueError(f"post_norm has {found}; expected {expected}")
        return options | {f"post_{name}": post[name] for name in ("norm_weight", "norm_bias")}

    def forward(
        self, x: Tensor, *, branch_scale: Tensor | None = None, **affine: Unpack[GivenAffine]
    ) -> Any:
        """See `freenorm.sandwich_mlp`."""
        return self._run(
            sandwich_mlp, x, self._norm_options(x, affine) | self._branch(branch_scale)
        )
