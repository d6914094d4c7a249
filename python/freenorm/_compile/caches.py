"""Keeps PyTorch's compile caches from serving code that was traced from another freenorm.

A cache's key has the names of our operators, but not their backward passes or the shapes of their
results. So a digest of our source is added where each key is made. `cache_key_tag` will not do for
that: users set it for themselves, and in newer releases each thread has its own.
"""

import hashlib
from functools import partial, wraps
from pathlib import Path
from types import ModuleType
from typing import Any

from freenorm._ops.when_imported import when_imported


def source_digest(package: Path) -> str:
    digest = hashlib.sha256()
    for path in sorted(package.rglob("*.py")):
        if path.is_file():  # An editor's lock file is a link to nothing.
            digest.update(f"{path.relative_to(package)}\0".encode() + path.read_bytes() + b"\0")
    return digest.hexdigest()


def _key_graphs(digest: str, codecache: ModuleType) -> None:
    """Every attribute of this class is hashed, for the FX graph cache and for AOTAutograd's."""
    details = codecache.FxGraphHashDetails
    initialize = details.__init__

    @wraps(initialize)
    def initialize_with_digest(self: Any, *args: Any, **kwargs: Any) -> None:
        initialize(self, *args, **kwargs)
        self.freenorm_source = digest

    details.__init__ = initialize_with_digest


def _key_frames(digest: str, package: ModuleType) -> None:
    """Under `caching_precompile`, Dynamo loads a function's compiled code by this name alone."""
    name_of = package.CompilePackage.source_id_from_fn

    def name_with_digest(*args: Any, **kwargs: Any) -> str:
        return hashlib.sha256((name_of(*args, **kwargs) + digest).encode()).hexdigest()

    package.CompilePackage.source_id_from_fn = staticmethod(name_with_digest)


def key_caches_on_source() -> None:
    # The files are read now, since an upgrade may replace them while this process runs.
    digest = source_digest(Path(__file__).parents[1])
    when_imported("torch._inductor.codecache", partial(_key_graphs, digest))
    when_imported("torch._dynamo.package", partial(_key_frames, digest))
