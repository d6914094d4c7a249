"""The source keeps its layers and its small folders."""

import ast
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
PACKAGE = ROOT / "python" / "freenorm"
# A layer imports only those before it. `_bench` and `_cli` also use the public names.
LAYERS = [
    *("_plan", "_calls", "_reference", "_ops", "_autograd", "_attention", "_functional"),
    *("nn", "_compile", "__init__", "_bench", "_cli", "__main__"),
]


def imported_layers(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package, layer, *_ = f"{prefix}{alias.name}.".split(".")
                if package == "freenorm":
                    yield layer if layer in LAYERS else "__init__"


def test_no_import_points_upward():
    upward = [
        f"{path.relative_to(PACKAGE)} imports {layer}"
        for path in PACKAGE.rglob("*.py")
        for layer in imported_layers(path)
        if LAYERS.index(layer) > LAYERS.index(Path(path.relative_to(PACKAGE).parts[0]).stem)
    ]
    assert not upward


@pytest.mark.parametrize("top", ["benchmarks", "include", "python", "src", "tests"])
def test_no_folder_has_more_than_25_files(top):
    suffixes = {".py", ".h", ".cpp", ".cu", ".cuh", ".txt"}
    counts = Counter(path.parent for path in (ROOT / top).rglob("*") if path.suffix in suffixes)
    assert max(counts.values()) <= 25, counts.most_common(1)
