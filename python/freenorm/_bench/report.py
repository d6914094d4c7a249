"""A benchmark's run: it prints each case as a table's row, and keeps all of them in a JSON file."""

import argparse
import json
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

import freenorm
from freenorm._bench.tables import Row, Table


def why_no_gpu() -> str:
    if torch.version.cuda is None:
        return "this PyTorch was built without CUDA"
    return "PyTorch finds no NVIDIA GPU, or no driver for one"


def add_json_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")


class Report:
    def __init__(self, program: str, path: Path | None = None, dtype: str = "bf16") -> None:
        """Exits if the path cannot be a file's, or if there is no GPU."""
        if path and (path.is_dir() or not path.parent.is_dir()):
            sys.exit(f"{program}: --json is {path}; expected a file in a folder that exists")
        if not torch.cuda.is_available():
            sys.exit(f"{program}: needs a GPU, and {why_no_gpu()}")
        self._program, self._path = program, path
        self.contents: dict[str, Any] = {
            "gpu": torch.cuda.get_device_name(),
            "cuda": torch.version.cuda,
            "torch": torch.__version__,
            "freenorm": freenorm.__version__,
            "dtype": dtype,
            "cases": {},
        }

    def record(self, name: str, result: Row | str, section: str = "cases") -> None:
        """Writes the file at once, so that a run that is cut short loses little."""
        self.contents.setdefault(section, {})[name] = result
        if self._path:
            self._path.write_text(json.dumps(self.contents, indent=1) + "\n")

    def tabulate(self, table: Table, cases: Mapping[str, Callable[[], Row]]) -> dict[str, Row]:
        """Measures each case. A case's name starts with that of its suite, and a slash."""
        if not cases:
            return {}
        width = max(map(len, cases))
        print(f"\n{self.contents['gpu']}, {self.contents['dtype']}, {table.title}")
        print(" " * (width + 9) + table.header())
        rows = {}
        for index, (name, measure) in enumerate(cases.items(), 1):
            # The label comes first, and shows the progress while Inductor compiles.
            print(f"{f'{index}/{len(cases)}':>7}  {name:{width}}", end="", flush=True)
            try:
                rows[name] = measure()
            except torch.OutOfMemoryError:
                sys.exit(f"\n{self._program}: {name} does not fit in this GPU's memory")
            torch.cuda.empty_cache()
            print(table.line(rows[name]), flush=True)
            self.record(name, rows[name], table.section)
        if table.ratios:
            for suite in dict.fromkeys(name.split("/")[0] for name in rows):
                members = [row for name, row in rows.items() if name.startswith(f"{suite}/")]
                print(f"{suite}, {table.summary(members)}")
        print(table.legend)
        return rows
