"""Times Hopper's softmax kernels beside `scaled_dot_product_attention`, which picks its own kernel.

The choice between the two, in freenorm/_attention/sdpa.py, follows these times.
"""

import argparse
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import freenorm
from freenorm._bench import timing
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Row, Table
from freenorm._plan import forced

TABLE = Table(
    dict.fromkeys(("pytorch", "freenorm"), "10.1f"),
    ("speedup",),
    """
Shapes are batch x queries x keys x heads x heads of keys x head size. A mask is a dense boolean
tensor that hides up to half of each sequence as padding. freenorm's time includes reducing it.
speedup  pytorch / freenorm""",
    geometric=True,
)


class Case(NamedTuple):
    batch: int
    queries: int
    keys: int
    heads: int
    key_heads: int
    size: int
    is_causal: bool = False
    has_mask: bool = False
    dropout: float = 0.0

    @property
    def name(self) -> str:
        flags = zip(("causal", "mask", "dropout"), self[6:], strict=True)
        return "/".join(["x".join(map(str, self[:6])), *(name for name, is_on in flags if is_on)])

    def inputs(self) -> dict[str, Tensor]:
        of_queries, of_keys = (self.queries, self.heads), (self.keys, self.key_heads)
        shapes = {"q": of_queries, "k": of_keys, "v": of_keys, "grad": of_queries}
        return {
            name: torch.randn(self.batch, *shape, self.size, dtype=torch.bfloat16)
            for name, shape in shapes.items()
        }

    def mask(self) -> Tensor | None:
        if not self.has_mask:
            return None
        lengths = torch.linspace(self.keys, self.keys // 2, self.batch).view(-1, 1, 1, 1)
        seen = (torch.arange(self.keys) < lengths).expand(-1, -1, self.queries, -1)
        return seen.tril(self.keys - self.queries) if self.is_causal else seen.contiguous()


CASES = (
    Case(8, 2048, 2048, 32, 8, 64, is_causal=True, has_mask=True),
    Case(8, 2048, 2048, 16, 8, 128, is_causal=True, has_mask=True),
    Case(80, 512, 512, 12, 12, 64, has_mask=True, dropout=0.1),
    Case(1, 2048, 2048, 32, 2, 128, is_causal=True, has_mask=True),
    Case(32, 1024, 1024, 12, 12, 64, is_causal=True, dropout=0.1),
    Case(32, 1024, 1024, 12, 12, 64, is_causal=True),
    Case(8, 2048, 2048, 32, 8, 128, is_causal=True),
    Case(8, 2048, 2048, 32, 1, 128, is_causal=True),
    Case(2, 1024, 1024, 12, 12, 64, is_causal=True),
    Case(168, 197, 197, 12, 12, 64),
    Case(96, 256, 256, 16, 16, 72),
    Case(16, 4, 1024, 8, 8, 128),
    Case(1, 1, 8192, 32, 8, 128),
    Case(1, 1, 65536, 32, 8, 128),
    Case(1, 1, 1024, 32, 8, 128),
    Case(12, 1, 4096, 32, 8, 128),
    Case(20, 1, 4096, 32, 8, 128),
    Case(64, 1, 2048, 32, 8, 128),
    Case(8, 1, 4096, 32, 8, 64, has_mask=True),
)


def measure(case: Case, trains: bool) -> Row:
    mask, is_causal = case.mask(), case.is_causal and not case.has_mask

    def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return freenorm.gdpa(
            q, k, v, activation="softmax", causal=is_causal, mask=mask, dropout=case.dropout
        )

    def theirs(*heads: Tensor) -> Tensor:
        q, k, v = (each.transpose(1, 2) for each in heads)
        return F.scaled_dot_product_attention(
            q, k, v, mask, case.dropout, is_causal, enable_gqa=case.key_heads < case.heads
        ).transpose(1, 2)

    def run(side: str, inputs: timing.Inputs) -> object:
        heads = [inputs[name].detach().requires_grad_(trains) for name in "qkv"]
        result = ours(*heads) if side == "freenorm" else theirs(*heads)
        return torch.autograd.grad(result, heads, inputs["grad"]) if trains else result

    sides = {side: partial(run, side) for side in ("pytorch", "freenorm")}
    times = timing.compare(sides, timing.input_sets(case.inputs))
    return times | {"speedup": times["pytorch"] / times["freenorm"]}


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    report = Report("sdpa", parser.parse_args(arguments).json)
    cases = {
        f"{suite}/{case.name}": partial(measure, case, suite == "sdpa_train")
        for suite in ("sdpa", "sdpa_train")
        for case in CASES
    }
    with torch.device("cuda"), forced("fused"):
        report.tabulate(TABLE, cases)


if __name__ == "__main__":
    main()
