"""Creates or updates the checkout's virtual environment: prepare_environment.py DIRECTORY [EXTRA].

The environment sees every package of the interpreter that runs this script, even if that is itself
in a virtual environment. So an installed PyTorch is reused, and pip fetches only what is missing.
"""

import importlib.util
import re
import shutil
import site
import subprocess
import sys
import venv
from pathlib import Path

PROJECT = Path(__file__).parent.parent / "pyproject.toml"


def requirements(key: str) -> list[str]:
    """A one-line list from pyproject.toml. Python 3.10 has no TOML parser."""
    (line,) = re.findall(rf"^{key} = \[(.*)\]$", PROJECT.read_text(), re.MULTILINE)
    return re.findall(r'"([^"]+)"', line)


def missing_build_tools() -> list[str]:
    tools = [] if shutil.which("ninja") else ["ninja"]
    version = []
    if shutil.which("cmake"):
        banner = subprocess.check_output(["cmake", "--version"], text=True)
        version = [int(number) for number in re.findall(r"\d+", banner)[:2]]
    return tools if version >= [3, 25] else [*tools, "cmake>=3.25"]


def create(directory: Path) -> None:
    print(f"Creating {directory} on top of {sys.executable}", flush=True)
    venv.create(directory, symlinks=True, with_pip=importlib.util.find_spec("pip") is None)
    inherited = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    inherited += site.getsitepackages()
    (packages,) = directory.glob("lib/python*/site-packages")
    lines = [f"import site; site.addsitedir({folder!r})" for folder in inherited]
    lines.append(str(PROJECT.parent.resolve() / "python"))
    (packages / "freenorm.pth").write_text("\n".join(lines) + "\n")


def main() -> None:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit(f"{sys.executable} is too old; freenorm needs Python 3.10 or later")
    directory, *extras = sys.argv[1:]
    python = Path(directory) / "bin" / "python"
    if not python.exists():
        create(Path(directory))
    wanted = [item for key in ("dependencies", *extras) for item in requirements(key)]
    command = [str(python), "-m", "pip", "install", *wanted, *missing_build_tools()]
    sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
