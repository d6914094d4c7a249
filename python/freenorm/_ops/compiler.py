"""Tells PyTorch's compiler what it must know of our operators, when it first traces one of them.

Doing that on import would load the compiler, which takes seconds.
"""

import hashlib
from collections.abc import Callable
from functools import cache, wraps
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import _disable_current_modes

NAMES: list[str] = []  # Every operator of ours that a compiled graph can hold.


def source_digest(package: Path) -> int:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.is_file():  # An editor's lock file is a link to nothing.
            digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes() + b"\0")
    return int.from_bytes(digest.digest()[:7], "big")


# A compile cache's key has the names of our operators, but not their backward passes or the shapes
# of their results, so it gets this digest too. The files are read now, since an upgrade may replace
# them while this process runs. `cache_key_tag` will not do: users set that for themselves.
SOURCE = source_digest(Path(__file__).parents[1])


@cache
def prepare() -> None:
    with _disable_current_modes():
        from torch._inductor import codecache, lowering

    # For an operator that it has not met, Inductor describes the operands. In PyTorch 2.11, that
    # takes time exponential in the depth of the graph up to there.
    known: set[str] = getattr(lowering, "FALLBACK_ALLOW_LIST", set())
    known.update(NAMES)
    # Nothing else reads the operand of `identity`, so Inductor needs no copy.
    lowering.register_lowering(identity, type_promotion_kind=None)(lambda tensor: tensor)

    # Every attribute of this class is hashed, for the FX graph cache and for AOTAutograd's.
    details: Any = codecache.FxGraphHashDetails
    initialize = details.__init__

    @wraps(initialize)
    def initialize_with_digest(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self.freenorm_source = SOURCE

    details.__init__ = initialize_with_digest


def register_fake(name: str, shapes: Callable[..., Any]) -> None:
    """Every tracer runs an operator's fake kernel before it compiles anything."""

    def fake(*arguments: Any) -> Any:
        prepare()
        return shapes(*arguments)

    NAMES.append(name)
    torch.library.register_fake(name, fake)


# A copy that stays in a graph until it is partitioned. Inductor would remove PyTorch's `clone`.
_IDENTITY = "freenorm::_identity"
torch.library.define(_IDENTITY, "(Tensor tensor) -> Tensor", tags=[torch.Tag.pt2_compliant_tag])
torch.library.impl(_IDENTITY, "default", torch.clone)
torch.library.register_fake(_IDENTITY, torch.empty_like)
torch.library.register_autograd(_IDENTITY, lambda _, grad: grad)
identity = torch.ops.freenorm._identity.default
