"""Builds the sdist, and of it a manylinux wheel for the CUDA of the nvcc on the path, into dist/.

The wheel serves every supported Python and PyTorch, given a PyTorch for that major version of CUDA.
"""

import argparse
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
# `import torch` loads these, and its own wheels bring them.
FROM_PYTORCH = ("libtorch_cpu.so", "libcublasLt.so.*")


def cuda_major() -> str:
    if not shutil.which("nvcc"):
        sys.exit("a wheel must have the GPU kernels, but nvcc is not on the path")
    banner = subprocess.check_output(["nvcc", "--version"], text=True)
    return str(re.findall(r"release (\d+)", banner)[0])


def run(*arguments: str | Path) -> None:
    subprocess.run([sys.executable, "-m", *arguments], check=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    settings = (
        f"--config-setting=wheel.build-tag={cuda_major()}cuda",  # A tag must begin with a digit.
        "--config-setting=cmake.define.CMAKE_SKIP_INSTALL_RPATH=ON",
    )
    with tempfile.TemporaryDirectory(prefix="freenorm-") as folder:
        run("build", "--no-isolation", *settings, "--outdir", folder, ROOT)
        (sdist,), (wheel,) = Path(folder).glob("*.tar.gz"), Path(folder).glob("*.whl")
        excluded = (f"--exclude={name}" for name in FROM_PYTORCH)
        run("auditwheel", "repair", *excluded, "--wheel-dir", ROOT / "dist", wheel)
        shutil.copy(sdist, ROOT / "dist")


if __name__ == "__main__":
    main()
