"""What the fused modules with a sum have in common: the branch before that sum."""

from typing import Any

from torch import Tensor

from freenorm._calls import checks
from freenorm._calls.checks import NormKind
from freenorm.nn import _norms
from freenorm.nn._children import Fused, require_width
from freenorm.nn._norms import GivenAffine, Norm
from freenorm.nn._parts import Parts


class Branched(Fused):
    """Its `dropout` is a probability, which applies only in training mode."""

    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.dropout = checks.dropout_rate(dropout)

    def _branch(self, scale: Tensor | None) -> dict[str, Any]:
        return {"dropout": self.dropout if self.training else 0.0, "branch_scale": scale}

    def _add_norms(self, parts: Parts, kind: NormKind, width: int, branch: NormKind | None) -> None:
        """The children `norm`, which follows the sum, and `branch_norm`, which may be None."""
        checks.choice("branch_norm", branch, checks.OPTIONAL_NORMS)
        self.norm = parts.norm(kind, width)
        self.branch_norm = None if branch is None else parts.norm(branch, width)

    def _adopt_branch_norm(self, branch_norm: Norm | None) -> None:
        if branch_norm is not None:
            found, norm = _norms.width_of("branch_norm", branch_norm), self.norm
            require_width("branch_norm's width", found, "norm", norm.normalized_shape[0])
            _norms.branch_arguments(branch_norm, norm, _norms.is_zero_centered(norm))
            self._adopt(branch_norm=branch_norm)

    def _tail(self, x: Tensor, scale: Tensor | None, affine: GivenAffine) -> dict[str, Any]:
        """The arguments for the branch with any norm of its own, and for the norm after the sum."""
        norm, branch_norm = self._child("norm"), self.branch_norm
        options = _norms.arguments_of(norm, x, given=affine)
        if self.dropout or scale is not None:
            options |= self._branch(scale)
        if branch_norm is not None:
            _norms.width_of("branch_norm", branch_norm)
            options |= _norms.branch_arguments(branch_norm, norm, options["zero_centered"])
        return options

    def _describe(self, *options: str) -> str:
        return ", ".join([*options, *[f"dropout={self.dropout}"] * (self.dropout > 0)])
