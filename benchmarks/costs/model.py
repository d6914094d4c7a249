"""The planner's own cost model: the header of its parameters, and a library built from its code."""

import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

ROOT = Path(__file__).parents[2]
HEADER = ROOT / "src" / "host" / "cost" / "parameters.h"
BUILD = ROOT / "build" / "costs"

Vector = NDArray[np.float64]

_DECLARATION = re.compile(r"double (\w+) = ([^;]+); +// \[(.+), (.+)\]")
_ROW = np.dtype([("call", np.int64), ("is_held_out", np.int64), ("cycles", np.float64)])


class Parameter(NamedTuple):
    name: str
    value: float
    least: float
    most: float


def read_parameters(header: Path) -> list[Parameter]:
    declarations = _DECLARATION.findall(header.read_text())
    return [Parameter(name, *map(float, numbers)) for name, *numbers in declarations]


def write_values(header: Path, values: Vector) -> None:
    remaining = iter(values)

    def declaration(old: re.Match[str]) -> str:
        return f"double {old[1]} = {next(remaining):g};  // [{old[3]}, {old[4]}]"

    header.write_text(_DECLARATION.sub(declaration, header.read_text()))


def build_library() -> ctypes.CDLL:
    """Compiles the planner alone, which needs no CUDA."""
    options = ["-DFREENORM_CUDA=OFF", "-DFREENORM_COSTS=ON", "--log-level=WARNING"]
    subprocess.run(["cmake", "-S", ROOT, "-B", BUILD, "-G", "Ninja", *options], check=True)
    subprocess.run(["cmake", "--build", BUILD], check=True)
    library = ctypes.CDLL(str(BUILD / "benchmarks" / "costs" / "libfreenorm_costs.so"))
    library.open_timings.restype = ctypes.c_void_p
    if library.parameter_count() != len(read_parameters(HEADER)):
        raise ValueError(f"a member in {HEADER} is not of the form `double x = 1;  // [0.5, 2]`")
    return library


class Regret(ctypes.Structure):
    """replay.h has the same fields, and says what they mean."""

    _fields_ = (
        ("calls", ctypes.c_int),
        *((name, ctypes.c_double) for name in ("mean", "percentile_95", "worst", "timed_share")),
    )


class Timings:
    """One of collect.py's files. `rows` has each timed way, and a call's ways are adjacent."""

    def __init__(self, library: ctypes.CDLL, path: Path) -> None:
        self._library, self._handle = library, ctypes.c_void_p(library.open_timings(bytes(path)))
        if not self._handle:
            raise ValueError(f"{path} is not a file that collect.py wrote")
        self.left_out: int = library.count_left_out(self._handle)
        self.rows = np.empty(library.list_rows(self._handle, None), _ROW)
        library.list_rows(self._handle, self.rows.ctypes)

    def __del__(self) -> None:
        self._library.close_timings(self._handle)

    def estimates(self, values: Vector) -> Vector:
        """The cycles of each row, by the model with these parameters."""
        cycles = np.empty(len(self.rows))
        self._library.estimate_rows(self._handle, values.ctypes, cycles.ctypes)
        return cycles

    def held_out_regret(self, values: Vector) -> Regret:
        regret = Regret()
        self._library.measure_regret(self._handle, values.ctypes, ctypes.byref(regret))
        return regret
