"""A norm with the plain or gated MLP that follows it."""

import torch
from torch import Tensor, nn

from freenorm._calls import checks as _checks
from freenorm._calls.activations import ActivationName
from freenorm._calls.checks import NormKind
from freenorm._functional.norm_mlp import norm_mlp
from freenorm.nn import _children, _norms
from freenorm.nn._children import Device, Fused, require_width, size
from freenorm.nn._norms import Norm
from freenorm.nn._parts import Parts


class NormMLP(Fused):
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
        super().__init__()
        _checks.activation(activation)
        self.activation = activation
        self.add_input = _checks.flag("add_input", add_input)
        width, hidden = size("in_features", in_features), size("hidden_features", hidden_features)
        outputs = width if out_features is None else size("out_features", out_features)
        if add_input:
            require_width("out_features", outputs, "the input, as add_input is True", width)
        parts = Parts(bias, eps, elementwise_affine, zero_centered, device, dtype)
        self.norm = parts.norm(norm, width)
        self.gate = parts.linear(width, hidden) if _checks.flag("gated", gated) else None
        self.up = parts.linear(width, hidden)
        self.down = parts.linear(hidden, outputs)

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
        width = _norms.width_of("norm", norm)
        hidden = _children.linear("up", up).out_features
        require_width("up.in_features", up.in_features, "norm", width)
        require_width("down.in_features", _children.linear("down", down).in_features, "up", hidden)
        if gate is not None:
            _children.linear("gate", gate)
            require_width("gate.in_features", gate.in_features, "norm", width)
            require_width("gate.out_features", gate.out_features, "up", hidden)
        fused = cls(
            width,
            hidden,
            down.out_features,
            norm="rms",
            activation=activation,
            gated=gate is not None,
            add_input=add_input,
            device="meta",
        )
        fused._adopt(norm=norm, gate=gate, up=up, down=down)
        return fused

    def forward(self, x: Tensor) -> Tensor:
        """See `freenorm.norm_mlp`."""
        up, down = _children.linear("up", self.up), _children.linear("down", self.down)
        options = _norms.arguments_of(self.norm, x)
        options |= {"activation": self.activation, "add_input": self.add_input}
        if self.gate is not None:
            gate = _children.linear("gate", self.gate)
            options |= {"gate_weight": gate.weight, "gate_bias": gate.bias}
        return norm_mlp(x, up.weight, down.weight, up.bias, down.bias, **options)

    def extra_repr(self) -> str:
        return f"activation={self.activation!r}, add_input={self.add_input}"
