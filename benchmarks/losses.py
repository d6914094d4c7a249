"""Trains a small GPT-2 with dropout under autocast, with and without freenorm's backend.

The text is the source of Python's standard library, as bytes. Each run has the same first weights
and the same batches, and its own dropout. It needs a Hopper GPU and `transformers`.
"""

import argparse
import statistics
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

import freenorm
from freenorm._bench.report import Report, add_json_argument
from freenorm._bench.tables import Table

# The backend and the seed of dropout, for each column.
RUNS = {"our_loss": ("freenorm", 1), "their_loss": ("inductor", 1), "other_loss": ("inductor", 2)}
WINDOW = 50
TABLE = Table(
    dict.fromkeys(RUNS, "12.4f"),
    (),
    "\nother_loss  torch.compile again, with other dropout masks",
    title=f"the mean loss of the last {WINDOW} steps",
)


class Sizes(NamedTuple):
    steps: int = 400
    batch: int = 32
    length: int = 512
    width: int = 512
    layers: int = 4


def train(backend: str, seed: int, sizes: Sizes, device: str = "cuda") -> list[float]:
    from transformers import GPT2Config, GPT2LMHeadModel

    files = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    text = torch.frombuffer(bytearray().join(map(Path.read_bytes, files)), dtype=torch.uint8)
    windows = text.to(device).unfold(0, sizes.length, 1)
    torch.manual_seed(0)
    starts = torch.randint(len(windows), (sizes.steps, sizes.batch)).to(device)
    shape = {"n_embd": sizes.width, "n_head": sizes.width // 64, "n_layer": sizes.layers}
    tokens = {"vocab_size": 256, "bos_token_id": 0, "eos_token_id": 0, "n_positions": sizes.length}
    model = GPT2LMHeadModel(GPT2Config(**shape, **tokens, use_cache=False)).to(device)
    compiled: Any = torch.compile(model, backend=backend)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 0.02, total_iters=WINDOW)
    torch.manual_seed(seed)
    losses = []
    for batch in starts:
        ids = windows[batch].long()
        with torch.autocast(device, torch.bfloat16):
            loss = compiled(input_ids=ids, labels=ids).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [float(each) for each in losses]


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_json_argument(parser)
    report, sizes = Report("losses", parser.parse_args(arguments).json), Sizes()
    with freenorm.record_fusions() as fusions:
        curves = {name: train(*run, sizes) for name, run in RUNS.items()}
    print(fusions)
    rows = {
        f"losses/Steps {end - WINDOW + 1} to {end}": {
            name: statistics.mean(it[end - WINDOW : end]) for name, it in curves.items()
        }
        for end in range(2 * WINDOW, sizes.steps + 1, 2 * WINDOW)
    }
    report.tabulate(TABLE, {name: row.copy for name, row in rows.items()})


if __name__ == "__main__":
    main()
