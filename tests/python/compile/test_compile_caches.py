"""No compile cache serves code that was traced from another version of the package."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import freenorm
from freenorm._ops.compiler import source_digest
from support.runtime import LET_AUTOGRAD_SETTLE

# Compiles a step twice. Its only operators are ours, so Inductor has no C++ to compile.
STEP = """
import json, sys, torch
if sys.argv[1] == "torch":
    import torch._dynamo.package, torch._inductor.codecache
import freenorm
from torch._dynamo.package import CompilePackage
from torch._dynamo.utils import counters

assert torch.compiler.config.cache_key_tag == "from the environment"
torch.compiler.config.cache_key_tag = "the user's"
freenorm._ops.library.unsupported_reason = lambda x, dtype: None
torch.manual_seed(0)
x, grad = torch.randn(4, 8, requires_grad=True), torch.randn(4, 8)
(expected,), hits = torch.autograd.grad(freenorm.layer_norm(x), x, grad), []
for _ in range(2):
    torch.compiler.reset()
    counters.clear()
    compiled = torch.compile(freenorm.layer_norm, options={"cpp.vec_isa_ok": False})
    (found,) = torch.autograd.grad(compiled(x), x, grad)
    torch.testing.assert_close(found, expected)
    autograd, inductor = counters["aot_autograd"], counters["inductor"]
    hits.append([autograd["autograd_cache_hit"] > 0, inductor["fxgraph_cache_hit"] > 0])
import freenorm._compile.backend
frame = CompilePackage.source_id_from_fn(freenorm.layer_norm)
print(json.dumps({"gradient": found.tolist(), "hits": hits, "frame": frame}))
"""

# A release with the same version number, whose backward pass normalizes its gradient first.
OTHER_BACKWARD = """
import freenorm
_usual = Node.backward
Node.backward = staticmethod(lambda ctx, y, *rest: _usual(ctx, freenorm.rms_norm(y), *rest))
"""


def run_step(packages, cache, imports_first):
    environment = os.environ | {
        "PYTHONPATH": str(packages),
        "TORCHINDUCTOR_CACHE_DIR": str(cache),
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        "TORCH_COMPILE_CACHE_KEY_TAG": "from the environment",
    }
    command = [sys.executable, "-c", STEP + LET_AUTOGRAD_SETTLE, imports_first]
    process = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_a_changed_package_misses_every_cache(tmp_path):
    original, copy = Path(freenorm.__file__).parent, tmp_path / "packages" / "freenorm"
    shutil.copytree(original, copy, ignore=shutil.ignore_patterns("*.so"))
    assert source_digest(copy) == source_digest(original)

    before = run_step(copy.parent, tmp_path / "cache", imports_first="torch")
    with (copy / "_autograd" / "node.py").open("a") as source:
        source.write(OTHER_BACKWARD)
    after = run_step(copy.parent, tmp_path / "cache", imports_first="freenorm")
    assert after["gradient"] != before["gradient"]
    assert after["frame"] != before["frame"]
    assert after["hits"] == before["hits"] == [[False, False], [True, True]]
