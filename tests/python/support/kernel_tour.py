"""Launches every family of kernels, forward and backward, on small calls.

Run as a script, it is the workload of scripts/sanitize.py. Its arguments name the steps to take.
"""

import sys
from dataclasses import replace
from functools import partial

import torch

from freenorm._calls.dropout import Dropout, draw_seed
from freenorm._ops import operators
from support import attention as attention_support
from support import blocks
from support.attention import AFFINE, LONG_KV, SHORT_KV, deterministic
from support.calls import EVERYTHING, VECTORS, run, without
from support.gradients import TENSORS, results_and_gradients
from support.linear_calls import make_heads_call
from support.mlp import BACKWARD, DOWN, request_of
from support.operations import OPERATIONS
from support.paths import PING_PONG, Path

# With so few SMs, each CTA takes several tiles, and so reuses its rings and mailboxes.
ONE_TILE = Path("one_tile", (128, 256), 1, sm_count=2)
CLUSTER = Path("cluster", (128, 128), 2, sm_count=4)
GLOBAL = Path("global", (128, 128), 1, sm_count=4)
LAZY = Path("lazy", (128, 256), 2, sm_count=6)
IN_TURNS = Path("unfused", PING_PONG, 2, sm_count=2)
PLAIN_GEMM = Path("unfused", (128, 128), 1, sm_count=6)
ACTIVATION_BACKWARD = Path("fused", (128, 128), 1, sm_count=6)
UNFUSED = Path("unfused")
DECODE = Path("decode")

M, K, N = 635, 200, 232  # Every edge is ragged, and the norms' backward passes regroup.
GATED = {"gated": True, "options": VECTORS}
# The operation, the forward and the backward path, and what differs from `_linear_step`'s defaults.
LINEAR_STEPS = {
    "one_tile": ("linear_norm_linear", ONE_TILE, ONE_TILE, {}),
    "cluster": ("linear_norm_linear", CLUSTER, CLUSTER, {}),
    "global": ("linear_norm_linear", GLOBAL, GLOBAL, {"norm": "rms", "dtype": torch.float16}),
    "unfused": ("linear_norm_linear", UNFUSED, UNFUSED, {}),
    "post_residual": ("linear_norm", GLOBAL, UNFUSED, {}),
    "lazy": ("norm_linear", LAZY, CLUSTER, {"n": (N, 64)}),
    "ping_pong": ("norm_linear", IN_TURNS, UNFUSED, {"m": 1000, "n": (N, 64)}),
    "transposed_fold": ("norm_linear", LAZY, GLOBAL, {"options": (*VECTORS, "transposed")}),
    "large_mean": ("norm_linear", LAZY, UNFUSED, {"dtype": torch.float16, "mean": 1000}),
    "mask": ("norm_linear", UNFUSED, UNFUSED, {"n": (N, 33), "activation": "relu"}),
    "decode": ("norm_linear", DECODE, UNFUSED, {"m": 50, "k": 1024}),
    "decode_without_a_fold": (
        "norm_linear",
        DECODE,
        UNFUSED,
        {"m": 3, "norm": "rms", "options": ()},
    ),
    "gate": ("norm_mlp", LAZY, UNFUSED, GATED),
    "decoded_gate": ("norm_mlp", DECODE, UNFUSED, GATED | {"m": 50}),
    "gate_without_a_norm": ("mlp_norm", PLAIN_GEMM, UNFUSED, GATED),
    "unfused_gate": ("norm_mlp", UNFUSED, UNFUSED, GATED),
    "odd_norm": ("norm", UNFUSED, UNFUSED, {"m": 40, "n": 257}),
    "packed_norm": ("norm", UNFUSED, UNFUSED, {"m": 300, "n": 1001, "options": VECTORS}),
    "wide_norm": ("norm", UNFUSED, UNFUSED, {"m": 3, "n": 40000}),
}
# Autograd cannot force these kernels, so their operators are called directly.
OPERATOR_STEPS = {
    "residual": (DOWN, PLAIN_GEMM, {"options": ["bias"]}),
    "activation_backward": (BACKWARD, ACTIVATION_BACKWARD, {"gated": False, "activation": "gelu"}),
    "gate_backward": (BACKWARD, ACTIVATION_BACKWARD, {"gated": True, "activation": "silu"}),
}
# The path, and the call's settings.
HEAD_STEPS = {
    "heads_in_turns": (IN_TURNS, {"biases": True, "qk_norm": "layer"}),
    "wide_heads": (Path("unfused", (128, 256), 1, sm_count=2), {"size": 256, "joined": True}),
    "odd_heads": (UNFUSED, {"size": 6, "biases": True}),
}
# The function, the path, and the block's options. Each is under autocast.
BLOCK_STEPS = {
    "block_in_a_cluster": ("linear_norm", CLUSTER, blocks.EVERYTHING),
    "block_of_peers": ("linear_norm", GLOBAL, ("dropout", "gate", "residual", "return_sum")),
    "block_with_no_norm": ("linear", Path("fused", sm_count=4), ("layer_scale", "residual")),
    "streaming_block": ("layer_norm", UNFUSED, blocks.EVERYTHING),
}
LONG = {"keys": (300, 9, 130), "affine": AFFINE}
SOFTMAX = {"block": {}, "activation": "softmax"}
# The path, whether the order of sums is fixed, and the call's settings.
ATTENTION_STEPS = {
    "short_gdpa": (Path("fused", SHORT_KV, sm_count=4), True, {"block": {}}),
    "short_cluster": (Path("cluster", SHORT_KV, sm_count=4), True, {"affine": AFFINE}),
    "short_global": (Path("global", SHORT_KV, sm_count=4), True, {"keys": 100, "pre_norm": "rms"}),
    # Each peer group has rows enough for a queue of several slices.
    "short_claims": (Path("global", SHORT_KV, sm_count=4), True, {"repeats": 12, "affine": AFFINE}),
    "short_kv_blocks": (Path("cluster", sm_count=4), True, {"keys": 300, "affine": AFFINE}),
    "norms_apart": (Path("fused", sm_count=1), True, {"affine": AFFINE}),
    "fp32_stream": (Path("fused", SHORT_KV, sm_count=4), True, {"affine": AFFINE, "is_wide": True}),
    "long_cluster": (
        Path("cluster", LONG_KV, sm_count=4),
        True,
        LONG | {"activation": "softmax", "causal": True},
    ),
    "long_global": (Path("global", LONG_KV, sm_count=4), True, LONG | {"key_heads": 1}),
    "long_gdpa_in_any_order": (
        Path("fused", LONG_KV, sm_count=4),
        False,
        {"block": {}, "keys": 300, "size": 64},
    ),
    "long_splits": (
        Path("fused", LONG_KV, sm_count=64),
        True,
        SOFTMAX | {"dense": (1, 100), "keys": 2000, "heads": 8, "key_heads": 1},
    ),
    "long_masks": (
        Path("fused", LONG_KV, sm_count=4),
        True,
        SOFTMAX | {"dense": (2, 200), "keys": 300, "dropout": 0.1, "has_mask": True},
    ),
    "decode_attention": (Path("fused"), True, SOFTMAX | {"dense": (2, 5), "keys": (1500, 70)}),
    "portable_block": (
        Path("portable", sm_count=1),
        True,
        LONG | {"activation": "softmax", "causal": True, "dropout": 0.1},
    ),
    "portable_splits": (
        Path("portable"),
        True,
        {"block": {}, "keys": 1100, "size": 200, "heads": 8, "key_heads": 1},
    ),
    "portable_stream": (Path("portable"), True, {"size": 40, "affine": AFFINE, "is_wide": True}),
}


def _train(function, call, tensors):
    with torch.no_grad():
        upstream = [torch.randn_like(result) / 16 for result in function(call)]
    results_and_gradients(function, call, upstream, tensors)


def _resized(path, scale):
    return path if scale == 1 else replace(path, sm_count=0)


def _linear_step(device, scale, name, forward, backward, changes):
    defaults = {"m": scale * M, "k": K, "n": N, "norm": "layer", "activation": "silu"}
    settings = defaults | {"options": EVERYTHING} | without(changes, "mean")
    call = OPERATIONS[name].make(device, **settings)
    call["x"] += changes.get("mean", 0)
    with _resized(forward, scale).forced(), _resized(backward, scale).forced(backward=True):
        _train(run, call, TENSORS)


def _operator_step(device, scale, subject, path, settings):
    call = subject.make(device, scale * M, K, N, **settings)
    subject.operator(*subject.arguments(call, request_of(_resized(path, scale))))


def _heads_step(device, scale, path, settings):
    with _resized(path, scale).forced():
        _train(run, make_heads_call(device, (3 * scale, 211), K, **settings), TENSORS)


def _block_step(device, scale, name, path, features):
    settings = {"rows": (3 * scale, 211), "k": K, "n": N, "is_autocast": True}
    block = blocks.make_block(name, device, features, **settings)
    with _resized(path, scale).forced():
        _train(block.run, block.call, block.tensors)


def _mask_step(device, scale):
    dropout = Dropout(0.5, draw_seed(torch.device(device)))
    operators.dropout_factors(torch.empty(scale * M, N, device=device), dropout)


def _attention_step(device, scale, path, is_ordered, settings):
    lengths = (scale * 330, 1, scale * 70) * settings.get("repeats", 1)
    is_wide = "is_wide" in settings
    settings, has_mask = without(settings, "is_wide", "repeats", "has_mask"), "has_mask" in settings
    call = attention_support.make_call(device, lengths, **settings)
    if has_mask:
        call["mask"] = torch.rand(settings["dense"][1], settings["keys"], device=device) < 0.5
    call["q"] = call["q"].float() if is_wide else call["q"]
    region = torch.autocast(device, torch.bfloat16, enabled=is_wide)
    with _resized(path, scale).forced(), deterministic(is_ordered), region:
        _train(run, call, attention_support.TENSORS)


def steps(device, scale=1):
    """Functions by name. With a greater `scale` there are more rows, and they may take every SM."""
    return {
        name: partial(function, device, scale, *arguments)
        for function, table in [
            (_linear_step, LINEAR_STEPS),
            (_operator_step, OPERATOR_STEPS),
            (_heads_step, HEAD_STEPS),
            (_block_step, BLOCK_STEPS),
            (_mask_step, {"dropout_factors": ()}),
            (_attention_step, ATTENTION_STEPS),
        ]
        for name, arguments in table.items()
    }


def main(names, device="cuda"):
    known = steps(device)
    if unknown := [name for name in names if name not in known]:
        sys.exit(f"the step is {unknown[0]!r}; expected one of {', '.join(known)}")
    torch.manual_seed(0)
    for name in names or known:
        print(name, flush=True)
        known[name]()
        getattr(torch, device).synchronize()


if __name__ == "__main__":
    main(sys.argv[1:])
