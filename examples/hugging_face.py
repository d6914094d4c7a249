"""Fine-tunes an unchanged Hugging Face model for a few steps, with its norms fused by one line."""

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import freenorm

TEXT = "A norm reads every row and writes it again, unless it runs inside the GEMM beside it. "


def main(arguments: Sequence[str] | None = None) -> list[float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--length", type=int, default=64, help="tokens in each sequence")
    parser.add_argument("--steps", type=int, default=5)
    options = parser.parse_args(arguments)
    if min(options.batch, options.steps, options.length - 1) < 1:
        parser.error("--batch and --steps must be at least 1, and --length at least 2")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    sentence = AutoTokenizer.from_pretrained(options.model)(TEXT)["input_ids"]
    ids = torch.tensor([(sentence * options.length)[: options.length]] * options.batch).to(device)

    # The model stays in eval mode, as it was loaded, so that the loss has no noise from dropout.
    model = torch.compile(model.to(device), backend="freenorm")

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    losses = []
    for step in range(options.steps):
        with freenorm.record_fusions() as report:
            loss = model(ids, labels=ids, use_cache=False).loss
        if report.decisions:  # Only a call that compiles has any.
            print(report)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        print(f"step {step + 1}: loss {losses[-1]:.4f}")
    return losses


if __name__ == "__main__":
    main()
